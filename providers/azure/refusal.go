package azure

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const (
	imdsName  = "the metadata service"
	entraName = "Entra"
)

// Render words a refusal in the two layouts that the service has for errors.
func (p *provider) Render(r *http.Request, refusal *providers.Refusal) *providers.Reply {
	status := p.status(r, refusal)
	transient := status == http.StatusGone || status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable ||
		status == refusal.Status && fromCloud(refusal)

	reply := metadataError(status, refusal.Error())
	if path := paths.Clean(r.URL.Path); paths.Within(path, identityPath) || p.isAppService(path) {
		code := "invalid_request"
		if transient {
			code = "temporarily_unavailable"
		}
		reply.Body = encodeJSON(map[string]string{"error": code, "error_description": refusal.Error()})
	}
	if wait := retryAfter(r, refusal); transient && wait > 0 {
		reply.Header.Set("Retry-After", strconv.Itoa(int((wait+time.Second-1)/time.Second)))
	}
	return reply
}

// isProbe tells an SDK that looks for the service, with no header on purpose,
// from a client that wants a token. Python and .NET probe with a whole query.
func isProbe(r *http.Request) bool {
	q, malformed := parseQuery(r.URL.RawQuery)
	return q.resource == "" && malformed == nil || strings.Contains(r.UserAgent(), "azsdk-")
}

func headerRequired(r *http.Request, reason providers.Reason) *providers.Refusal {
	q, _ := parseQuery(r.URL.RawQuery)
	params := url.Values{"api-version": {tokenVersion}, "resource": {cmp.Or(providers.Clip(q.resource), exampleResource)}}
	if q.selector.Kind != byDefault && len(q.selector.ID) <= maxSelectorLength {
		params.Set(q.selector.Kind.String(), q.selector.ID)
	}
	return providers.Refuse(reason, http.StatusBadRequest, "Required metadata header not specified").
		WithFix("send it: curl -H Metadata:true %s (for a client that cannot, set tokenlessCredentials: true in its rule)",
			providers.ShellURL(r, tokenPath+"?"+params.Encode()))
}

func badRequest(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonBadRequest, http.StatusBadRequest, format, args...)
}

func wrongMethod(method, path, allowed string) *providers.Refusal {
	return providers.Refuse(providers.ReasonBadRequest, http.StatusMethodNotAllowed, "%q does not take %q", providers.Clip(path), providers.Clip(method)).
		WithFix("use %s", allowed)
}

func sensitivePath(access *providers.Access, method, path string, row *entry) *providers.Refusal {
	opener := string(row.group)
	if row == &unlisted {
		opener = providers.Clip(path)
	}
	return providers.Refuse(providers.ReasonSensitivePath, http.StatusNotFound, "%s %s is sensitive, and closed to %s", method, providers.Clip(path), access.Caller).
		WithFix("add allowPaths: [%s] to %s", opener, access.DescribeRule())
}

func noIdentity(access *providers.Access) *providers.Refusal {
	if access.Grant.NoIdentity != nil {
		return access.Grant.NoIdentity
	}
	return providers.Refuse(providers.ReasonNoIdentity, http.StatusBadRequest, "%s has no Azure identity", access.Caller).
		WithFix("add azure: [{clientId: CLIENT_ID}] to %s", access.DescribeRule())
}

func otherIdentity(access *providers.Access, asked selector) *providers.Refusal {
	var own []string
	unnamed := false
	for i := range access.Grant.Azure {
		names := idsOf(&access.Grant.Azure[i])
		own = append(own, names.best().ID)
		unnamed = unnamed || names[asked.Kind] == ""
	}
	refusal := providers.Refuse(providers.ReasonOtherIdentity, http.StatusBadRequest,
		"Identity not found: %s has no identity with the %s %q, only %s", access.Caller, asked.Kind, providers.Clip(asked.ID), strings.Join(own, ", "))
	if unnamed {
		return refusal.WithFix("select by client_id or not at all, or give the identity its %s in %s", asked.Kind.policyKey(), access.DescribeRule())
	}
	return refusal.WithFix("select one of those (SDKs take it from AZURE_CLIENT_ID), or add the identity to %s", access.DescribeRule())
}

func reservedIdentity(access *providers.Access) *providers.Refusal {
	return providers.Refuse(providers.ReasonOtherIdentity, http.StatusBadRequest,
		"the node's identity that this request leads to is reserved for other pods, and via: node does not reach it").
		WithFix("select another with client_id, or name that identity in %s as well", access.DescribeRule())
}

func anonymousToken() *providers.Refusal {
	return providers.Refuse(providers.ReasonOtherIdentity, http.StatusBadRequest,
		"the token does not say whose it is, so it may be of an identity that is reserved for other pods").
		WithFix("select it by client_id, or name it in the rule by its clientId in place of via: node")
}

func resourceNotAllowed(access *providers.Access, identity *providers.AzureIdentity, resource string) *providers.Refusal {
	refusal := providers.Refuse(providers.ReasonResourceNotAllowed, http.StatusBadRequest,
		"%s may not have tokens for %q, only for %s", access.Caller, providers.Clip(resource), strings.Join(identity.Resources, ", ")).
		WithFix("add it to resources in %s", access.DescribeRule())
	refusal.Identity = cmp.Or(identity.ClientID, string(identity.Via))
	return refusal
}

func noTenant() *providers.Refusal {
	return refused("the federated identity has no tenant").
		WithFix("set --azure-tenant-id (chart: azure.tenantId), tenantId in the rule, or the service account's annotation azure.workload.identity/tenant-id")
}

// refused is a failure that lasts until somebody changes a setting.
func refused(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonCredentialRefused, http.StatusBadRequest, format, args...)
}

// malformedReply quotes nothing of the reply, which could hold a token.
func malformedReply(service string) *providers.Refusal {
	return providers.Refuse(providers.ReasonCredentialUnavailable, http.StatusServiceUnavailable, "%s sent a reply that holds no usable token", service)
}
