package azure

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const resourceFix = "check the resource: it is the service's audience, such as https://vault.azure.net, with no path and no /.default"

var guid = regexp.MustCompile(`^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$`)

// managedAdvice adds a fix to the metadata service's refusal of a token.
func (p *provider) managedAdvice(ctx context.Context, refusal *providers.Refusal, key tokenKey) *providers.Refusal {
	switch {
	case upstream.Says(refusal, "invalid_resource", "aadsts500011:"):
		return refusal.WithFix(resourceFix)
	case upstream.Says(refusal, "multiple user assigned identities"):
		return refusal.WithFix("select one with client_id; SDKs take it from AZURE_CLIENT_ID")
	case !upstream.Says(refusal, "identity not found"):
		return refusal
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	vm, _ := p.metadata.machine(ctx) // the command has placeholders if this fails
	kind, name := "vmss", vm.compute("vmScaleSetName")
	// Identities belong to the machine, unless it is in a scale set that is not flexible.
	if name == "" || strings.Contains(strings.ToLower(vm.compute("resourceId")), "/microsoft.compute/virtualmachines/") {
		kind, name = "vm", cmp.Or(vm.compute("name"), "VM_NAME")
	}
	identity := azLookup(key.Selector, "id", "IDENTITY_RESOURCE_ID")
	if id := cmp.Or(key.Selector.ids()[byResourceID], key.ResourceID); id != "" {
		identity = providers.ShellQuote(id)
	}
	return refusal.WithFix("the identity is not attached to this node; attach it: az %s identity assign --subscription %s --resource-group %s --name %s --identities %s", kind,
		providers.ShellQuote(cmp.Or(vm.compute("subscriptionId"), "SUBSCRIPTION")), providers.ShellQuote(cmp.Or(vm.compute("resourceGroupName"), "RESOURCE_GROUP")),
		providers.ShellQuote(name), identity)
}

// advice adds a fix to Entra's refusal of a token, by the AADSTS number in its text.
func (c *entraCall) advice(refusal *providers.Refusal) *providers.Refusal {
	says := func(numbers ...string) bool {
		return slices.ContainsFunc(numbers, func(number string) bool { return upstream.Says(refusal, "aadsts"+number+":") })
	}
	clientID := providers.ShellQuote(c.key.Selector.ID)
	switch {
	case says("70021", "70025", "700211", "700212", "700213"): // no federated credential matches the token
		return refusal.WithFix("let the identity trust this service account, then allow a few minutes: %s", c.federateCommand())
	case says("700024"):
		return upstream.Unavailable("%s", refusal.Message).
			WithFix("the assertion was outside its lifetime: check the clocks of the node and the API server, and that a token file is being renewed")
	case says("700016", "90002"): // no such client, or no such tenant
		return refusal.WithFix("check that %s is a client id, not an object id; if its tenant is not %s, correct the tenant in tenantId, "+
			"azure.workload.identity/tenant-id or --azure-tenant-id", clientID, c.key.Tenant)
	case says("500011", "70011"): // no such resource, or a malformed scope
		return refusal.WithFix(resourceFix)
	case says("7000215", "7000222"): // a wrong or expired secret
		return refusal.WithFix("put a current secret's value, not its id, in the client secret file; az ad app credential reset --append --id %s makes one", clientID)
	case says("700027") && c.cfg.Azure.ClientCertificateFile != "": // a bad signature
		return refusal.WithFix("register the certificate: az ad app credential reset --append --id %s --cert @CERTIFICATE.pem", clientID)
	case says("700027", "90061"): // a bad signature, or an issuer that Entra cannot reach
		return refusal.WithFix("Entra must be able to read %s, and it must lead to the API server's current signing keys; on AKS, run az aks update --enable-oidc-issuer for the cluster",
			providers.ShellQuote(strings.TrimSuffix(c.sent.Issuer, "/")+"/.well-known/openid-configuration"))
	}
	return refusal
}

func (c *entraCall) federateCommand() string {
	identity := "--identity-name " + azLookup(c.key.Selector, "name", "IDENTITY_NAME") +
		" --resource-group " + azLookup(c.key.Selector, "resourceGroup", "RESOURCE_GROUP")
	// A resource id has the form
	// /subscriptions/S/resourceGroups/G/providers/Microsoft.ManagedIdentity/userAssignedIdentities/N.
	if parts := strings.Split(c.key.ResourceID, "/"); len(parts) == 9 {
		identity = fmt.Sprintf("--identity-name %s --resource-group %s --subscription %s", providers.ShellQuote(parts[8]), providers.ShellQuote(parts[4]), providers.ShellQuote(parts[2]))
	}
	name := strings.NewReplacer("system:serviceaccount:", "", ":", "-", ".", "-").Replace(c.sent.Subject)
	// The command replaces any credential of the same name, so the name must differ between clusters.
	name = fmt.Sprintf("%.100s-%.4x", name, sha256.Sum256([]byte(c.sent.Issuer+" "+c.sent.Subject)))
	return fmt.Sprintf("az identity federated-credential create --name %s %s --issuer %s --subject %s --audiences %s",
		providers.ShellQuote(name), identity, providers.ShellQuote(c.sent.Issuer), providers.ShellQuote(c.sent.Subject), providers.ShellQuote(c.sent.Audience))
}

// azLookup returns a shell word that looks up a field of an identity. If the identity
// cannot be looked up, it returns the placeholder.
func azLookup(s selector, field, placeholder string) string {
	if !guid.MatchString(s.ID) {
		return placeholder
	}
	by := "clientId"
	if s.Kind == byObjectID {
		by = "principalId"
	}
	return fmt.Sprintf(`"$(az identity list --query "[?%s=='%s'].%s" --output tsv)"`, by, s.ID, field)
}
