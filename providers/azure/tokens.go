package azure

import (
	"crypto/subtle"
	"net/http"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	tokenVersion    = "2018-02-01"
	exampleResource = "https://management.azure.com/"
)

// answerToken serves the token path, behind the service's guard against
// requests that an application was tricked into making.
func (p *provider) answerToken(r *http.Request, peer providers.Peer, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	q, malformed := parseQuery(r.URL.RawQuery)
	switch {
	case !access.Grant.Tokenless && !hasMetadataHeader(r):
		return nil, headerRequired(r, providers.ReasonTokenRequired)
	case malformed != nil:
		return nil, malformed
	case !access.Grant.Tokenless && providers.IsForwarded(r, peer):
		return nil, providers.Refuse(providers.ReasonTokenRequired, http.StatusBadRequest,
			"the request has X-Forwarded-For, so the pod may be relaying it for somebody else").
			WithFix("send it directly; if the pod uses an HTTP proxy, add 169.254.169.254 to NO_PROXY")
	}
	return p.issue(r, access, &q)
}

func (p *provider) isAppService(clean string) bool {
	return strings.EqualFold(clean, providers.AzureAppServicePath) && p.appServiceHeader.Reveal() != ""
}

// answerAppService serves the form that SDKs use when IDENTITY_ENDPOINT is set.
func (p *provider) answerAppService(r *http.Request, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	if subtle.ConstantTimeCompare([]byte(r.Header.Get("X-Identity-Header")), []byte(p.appServiceHeader.Reveal())) != 1 {
		return nil, providers.Refuse(providers.ReasonTokenRequired, http.StatusBadRequest, "the header X-IDENTITY-HEADER is missing or wrong").
			WithFix("set IDENTITY_HEADER to what imds-proxy sidecar --print-env prints, and send that")
	}
	q, refusal := parseQuery(r.URL.RawQuery)
	if refusal != nil {
		return nil, refusal
	}
	return p.issue(r, access, &q)
}

// issue authorises a token request, and only then reads the cache.
func (p *provider) issue(r *http.Request, access *providers.Access, q *query) (*providers.Reply, *providers.Refusal) {
	if r.Method != http.MethodGet {
		return nil, wrongMethod(r.Method, tokenPath, http.MethodGet)
	}
	if refusal := q.checkToken(); refusal != nil {
		return nil, refusal
	}
	identity, refusal := choose(access, q.selector)
	switch {
	case refusal != nil:
		return nil, refusal
	case !allowsResource(identity, q.resource):
		return nil, resourceNotAllowed(access, identity, q.resource)
	}

	key := tokenKey{source: p.credentials.sourceOf(&access.Caller, identity, q.selector), Resource: q.resource}
	var issued *token
	if identity.Via == providers.ViaNode {
		issued, refusal = p.nodeToken(r.Context(), access, key)
	} else {
		issued, refusal = p.credentials.Get(r.Context(), key, &access.Caller)
	}
	if refusal != nil {
		return nil, refusal
	}
	if refusal := checkHolder(access, identity, &issued.holder); refusal != nil {
		return nil, refusal
	}
	return issued.reply(q.selector.Kind, time.Now()), nil
}

// hasMetadataHeader accepts True as well, which Microsoft's samples send.
func hasMetadataHeader(r *http.Request) bool {
	return strings.EqualFold(r.Header.Get("Metadata"), "true")
}
