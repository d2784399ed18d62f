package azure

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"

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

// explain words Entra's refusal of a token.
func (c *entraCall) explain() *providers.Refusal {
	e := readOAuthError(c.got.Body, c.proof.Reveal())
	refusal := refused("%s refused the token with %d: %q", entraName, c.got.Status, e.text())
	switch e.code() {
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
		// The reply is not Entra's. Most likely it is from a firewall or an HTTP proxy.
		if e.Error == "" {
			return upstream.Unavailable(providers.ReasonCredentialUnavailable, entraName, c.got, c.proof.Reveal())
		}
	}
	return refusal
}

func (c *entraCall) federateCommand() string {
	identity := "--identity-name " + azLookup(c.key.Selector, "name", "IDENTITY_NAME") +
		" --resource-group " + azLookup(c.key.Selector, "resourceGroup", "RESOURCE_GROUP")
	// /subscriptions/S/resourceGroups/G/providers/Microsoft.ManagedIdentity/userAssignedIdentities/N
	if parts := strings.Split(c.key.ResourceID, "/"); len(parts) == 9 {
		identity = fmt.Sprintf("--identity-name %s --resource-group %s --subscription %s", providers.ShellQuote(parts[8]), providers.ShellQuote(parts[4]), providers.ShellQuote(parts[2]))
	}
	claims := c.claims()
	name := strings.NewReplacer("system:serviceaccount:", "", ":", "-", ".", "-").Replace(claims.Subject)
	// The command replaces any credential of the same name, so the name must differ between clusters.
	name = fmt.Sprintf("%.100s-%.4x", name, sha256.Sum256([]byte(claims.Issuer+" "+claims.Subject)))
	return fmt.Sprintf("az identity federated-credential create --name %s %s --issuer %s --subject %s --audiences %s",
		providers.ShellQuote(name), identity, providers.ShellQuote(claims.Issuer), providers.ShellQuote(claims.Subject), providers.ShellQuote(claims.Audience))
}

func (c *entraCall) claims() upstream.Claims {
	return upstream.ReadClaims(c.proof.Reveal(), c.key.Namespace, c.key.ServiceAccount, providers.AzureAudience)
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

// oauthError is an error reply from the metadata service or from Entra.
type oauthError struct {
	Error       string `json:"error"`
	Description string `json:"error_description"`
	Codes       []int  `json:"error_codes"`
}

// readOAuthError also reads an error page from something in between, such as a firewall.
func readOAuthError(body []byte, secrets ...string) oauthError {
	var e oauthError
	if json.Unmarshal(body, &e) != nil {
		e.Description = upstream.PageText(body, secrets...)
	}
	e.Description = upstream.Redact(e.Description, secrets...)
	return e
}

func (e oauthError) code() int {
	if len(e.Codes) > 0 {
		return e.Codes[0]
	}
	if match := aadstsCode.FindStringSubmatch(e.Description); match != nil {
		code, _ := strconv.Atoi(match[1])
		return code
	}
	return 0
}

// text is the description without its trace ids, which differ on every call.
func (e oauthError) text() string {
	text, _, _ := strings.Cut(cmp.Or(e.Description, e.Error, "no reason given"), "Trace ID:")
	text = strings.TrimSpace(text)
	return text[:min(len(text), maxDescription)]
}
