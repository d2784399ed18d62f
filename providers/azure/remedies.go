package azure

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// Entra's AADSTS numbers.
const (
	codeInvalidScope    = 70011
	codeNoFederation    = 70021
	codeNoFederations   = 70025
	codeNoTenant        = 90002
	codeIssuerUnreached = 90061
	codeNoResource      = 500011
	codeNoClient        = 700016
	codeAssertionTime   = 700024
	codeBadSignature    = 700027
	codeWrongIssuer     = 700211
	codeWrongAudience   = 700212
	codeWrongSubject    = 700213
	codeWrongSecret     = 7000215
	codeExpiredSecret   = 7000222
)

const (
	maxDescription = 400
	resourceFix    = "check the resource: it is the service's audience, such as https://vault.azure.net, with no path and no /.default"
)

var (
	aadstsCode = regexp.MustCompile(`AADSTS(\d+)`)
	guid       = regexp.MustCompile(`^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$`)
)

// fault is an OAuth error, from the metadata service or from Entra.
type fault struct {
	Error       string `json:"error"`
	Description string `json:"error_description"`
	Codes       []int  `json:"error_codes"`
}

// readFault also reads a page from something in between, such as a firewall.
func readFault(body []byte, secrets ...string) fault {
	var f fault
	if json.Unmarshal(body, &f) != nil {
		f.Description = upstream.PageText(body, secrets...)
	}
	f.Description = upstream.Redact(f.Description, secrets...)
	return f
}

func (f fault) code() int {
	if len(f.Codes) > 0 {
		return f.Codes[0]
	}
	if match := aadstsCode.FindStringSubmatch(f.Description); match != nil {
		code, _ := strconv.Atoi(match[1])
		return code
	}
	return 0
}

// text is the description without its trace ids, which differ on every call.
func (f fault) text() string {
	text, _, _ := strings.Cut(cmp.Or(f.Description, f.Error, "no reason given"), "Trace ID:")
	text = strings.TrimSpace(text)
	return text[:min(len(text), maxDescription)]
}

// explain words the metadata service's refusal of a token.
func (m *managedIdentities) explain(ctx context.Context, key tokenKey, got *upstream.Reply) *providers.Refusal {
	f := readFault(got.Body)
	refusal := refused("%s refused the token with %d: %q", imdsName, got.Status, f.text())
	description := strings.ToLower(f.Description)
	switch {
	case f.Error == "invalid_resource", f.code() == codeNoResource:
		return refusal.WithFix(resourceFix)
	case strings.Contains(description, "multiple user assigned identities"):
		return refusal.WithFix("select one with client_id; SDKs take it from AZURE_CLIENT_ID")
	case !strings.Contains(description, "identity not found"):
		return refusal
	case key.Selector.Kind == byDefault:
		refusal = refused("the node has no managed identity (Identity not found)")
	default:
		refusal = refused("the identity %q is not attached to this node (Identity not found)", key.Selector.ID)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	vm, _ := m.metadata.machine(ctx) // the command has blanks without it
	return refusal.WithFix("attach it: %s", assignCommand(vm, key.source))
}

func assignCommand(vm machine, s source) string {
	kind, name := "vm", cmp.Or(vm.name, "VM_NAME")
	if vm.scaleSet != "" {
		kind, name = "vmss", vm.scaleSet
	}
	identity := lookUp(s.Selector, "id", "IDENTITY_RESOURCE_ID")
	if id := s.knownResourceID(); id != "" {
		identity = providers.ShellQuote(id)
	}
	return fmt.Sprintf("az %s identity assign --subscription %s --resource-group %s --name %s --identities %s", kind,
		providers.ShellQuote(cmp.Or(vm.subscription, "SUBSCRIPTION")), providers.ShellQuote(cmp.Or(vm.resourceGroup, "RESOURCE_GROUP")), providers.ShellQuote(name), identity)
}

func (s *source) knownResourceID() string {
	if s.Selector.Kind == byResourceID {
		return s.Selector.ID
	}
	return s.ResourceID
}

// lookUp is a shell word that finds a field of an identity, or else a blank to
// fill in.
func lookUp(s selector, field, blank string) string {
	if !guid.MatchString(s.ID) {
		return blank
	}
	by := "clientId"
	if s.Kind == byObjectID {
		by = "principalId"
	}
	return fmt.Sprintf(`"$(az identity list --query "[?%s=='%s'].%s" --output tsv)"`, by, s.ID, field)
}

// explain words Entra's refusal of a token.
func (c *entraCall) explain() *providers.Refusal {
	f := readFault(c.got.Body, c.shown.Reveal())
	refusal := refused("%s refused the token with %d: %q", entraName, c.got.Status, f.text())
	switch f.code() {
	case codeNoFederation, codeNoFederations, codeWrongIssuer, codeWrongAudience, codeWrongSubject:
		return refusal.WithFix("let the identity trust this service account, then allow a few minutes: %s", c.federateCommand())
	case codeAssertionTime:
		refusal.Reason, refusal.Status = providers.ReasonCredentialUnavailable, http.StatusServiceUnavailable
		return refusal.WithFix("the assertion was outside its lifetime: check the clocks of the node and the API server, and that a token file is being renewed")
	case codeNoClient:
		return refusal.WithFix("check that %s is a client id, not an object id, and that its tenant is %s", providers.ShellQuote(c.key.Selector.ID), providers.ShellQuote(c.key.Tenant))
	case codeNoTenant:
		return refusal.WithFix("correct the tenant %s in tenantId, azure.workload.identity/tenant-id or --azure-tenant-id", providers.ShellQuote(c.key.Tenant))
	case codeIssuerUnreached:
		return refusal.WithFix("Entra must be able to read %s; on AKS, run az aks update --enable-oidc-issuer for the cluster",
			providers.ShellQuote(strings.TrimSuffix(c.claims().Issuer, "/")+"/.well-known/openid-configuration"))
	case codeNoResource, codeInvalidScope:
		return refusal.WithFix(resourceFix)
	case codeWrongSecret, codeExpiredSecret:
		return refusal.WithFix("put a current secret's value, not its id, in the client secret file; az ad app credential reset --append --id %s makes one", providers.ShellQuote(c.key.Selector.ID))
	case codeBadSignature:
		if c.cfg.ClientCertificateFile == "" {
			return refusal.WithFix("the signing keys that %s publishes must be the API server's current ones", providers.ShellQuote(c.claims().Issuer))
		}
		return refusal.WithFix("register the certificate: az ad app credential reset --append --id %s --cert @CERTIFICATE.pem", providers.ShellQuote(c.key.Selector.ID))
	case 0:
		// Not Entra's own voice: a firewall or an HTTP proxy, most likely.
		if f.Error == "" {
			return upstream.Unavailable(providers.ReasonCredentialUnavailable, entraName, c.got, c.shown.Reveal())
		}
	}
	return refusal
}

func (c *entraCall) federateCommand() string {
	identity := "--identity-name " + lookUp(c.key.Selector, "name", "IDENTITY_NAME") +
		" --resource-group " + lookUp(c.key.Selector, "resourceGroup", "RESOURCE_GROUP")
	// /subscriptions/S/resourceGroups/G/providers/Microsoft.ManagedIdentity/userAssignedIdentities/N
	if parts := strings.Split(c.key.ResourceID, "/"); len(parts) == 9 {
		identity = fmt.Sprintf("--identity-name %s --resource-group %s --subscription %s", providers.ShellQuote(parts[8]), providers.ShellQuote(parts[4]), providers.ShellQuote(parts[2]))
	}
	claims := c.claims()
	name := strings.NewReplacer("system:serviceaccount:", "", ":", "-", ".", "-").Replace(claims.Subject)
	// Creating replaces a credential of the same name, such as another cluster's.
	name = fmt.Sprintf("%.100s-%.4x", name, sha256.Sum256([]byte(claims.Issuer+" "+claims.Subject)))
	return fmt.Sprintf("az identity federated-credential create --name %s %s --issuer %s --subject %s --audiences %s",
		providers.ShellQuote(name), identity, providers.ShellQuote(claims.Issuer), providers.ShellQuote(claims.Subject), providers.ShellQuote(claims.Audience))
}

func (c *entraCall) claims() upstream.Claims {
	return upstream.ReadClaims(c.shown.Reveal(), c.key.Namespace, c.key.ServiceAccount, providers.AzureAudience)
}
