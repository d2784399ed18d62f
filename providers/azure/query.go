package azure

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const (
	maxResourceLength = 512
	maxSelectorLength = 512
	maxNonceLength    = 32
)

// query holds the parameters that the proxy understands. All others are
// dropped, bypass_cache and authority among them.
type query struct {
	version  string
	format   string
	resource string
	nonce    string
	selector selector
}

// parameter is a known query key, under all its spellings.
type parameter uint8

const (
	paramVersion parameter = iota
	paramFormat
	paramResource
	paramNonce
	paramClientID
	paramObjectID
	paramResourceID
	parameterCount
)

var parameterNames = []struct {
	name string
	parameter
}{
	{"api-version", paramVersion},
	{"resource", paramResource},
	{"format", paramFormat},
	{"client_id", paramClientID},
	{"object_id", paramObjectID},
	{"principal_id", paramObjectID}, // App Service's spelling
	{"msi_res_id", paramResourceID},
	{"mi_res_id", paramResourceID}, // adal's and App Service's
	{"nonce", paramNonce},
}

// parseQuery reads a raw query. Keys match in any case and encoding, as they do
// upstream. It allocates only to decode escapes.
func parseQuery(raw string) (query, *providers.Refusal) {
	var (
		values [parameterCount]string
		seen   [parameterCount]bool
	)
	for pair := range strings.SplitSeq(raw, "&") {
		key, value, _ := strings.Cut(pair, "=")
		param, known := parameterNamed(key)
		if !known {
			continue
		}
		if seen[param] {
			return query{}, badRequest("the query parameter %q is given twice", key)
		}
		decoded, err := url.QueryUnescape(value)
		if err != nil {
			return query{}, badRequest("the query parameter %q has a broken %% escape", key)
		}
		values[param], seen[param] = decoded, true
	}

	q := query{
		version:  values[paramVersion],
		format:   values[paramFormat],
		resource: values[paramResource],
		nonce:    values[paramNonce],
	}
	for _, given := range [...]selector{
		{byClientID, values[paramClientID]},
		{byObjectID, values[paramObjectID]},
		{byResourceID, values[paramResourceID]},
	} {
		// Clients send an empty selector when their own setting is unset.
		if given.ID == "" {
			continue
		}
		if q.selector.Kind != byDefault {
			return query{}, badRequest("the request gives both %s and %s", q.selector.Kind, given.Kind).
				WithFix("select the identity by one of them")
		}
		q.selector = given
	}
	return q, nil
}

func parameterNamed(rawKey string) (parameter, bool) {
	key, err := url.QueryUnescape(rawKey)
	if err != nil {
		return 0, false
	}
	for _, known := range parameterNames {
		if len(key) == len(known.name) && strings.EqualFold(key, known.name) {
			return known.parameter, true
		}
	}
	return 0, false
}

// validVersion reports whether version has the form 2021-02-01 or
// 2021-02-01-preview. Only the service knows which of those exist.
func validVersion(version string) bool {
	return strings.HasPrefix(version, "20") && paths.Shaped(strings.TrimSuffix(version, "-preview"), "0000-00-00")
}

// wantsText reads the format parameter.
func (q *query) wantsText() (bool, *providers.Refusal) {
	switch {
	case q.format == "", strings.EqualFold(q.format, "json"):
		return false, nil
	case strings.EqualFold(q.format, "text"):
		return true, nil
	}
	return false, badRequest("the format %q is unknown", providers.Clip(q.format)).WithFix("use format=json or format=text")
}

// checkToken refuses a token request that the service would refuse, or that
// could be read in two ways. The api-version may be left out, as it may with
// aad-pod-identity.
func (q *query) checkToken() *providers.Refusal {
	switch {
	case q.version != "" && (!validVersion(q.version) || q.version < tokenVersion):
		return badRequest("the api-version %q is not valid for tokens", providers.Clip(q.version)).
			WithFix("use api-version=%s", tokenVersion)
	case q.resource == "":
		return badRequest("the query parameter resource is missing").
			WithFix("add the token's audience, such as resource=%s", exampleResource)
	case len(q.resource) > maxResourceLength:
		return providers.Refuse(providers.ReasonLimit, http.StatusBadRequest, "the resource is over the limit of %d bytes", maxResourceLength)
	case len(q.selector.ID) > maxSelectorLength:
		return providers.Refuse(providers.ReasonLimit, http.StatusBadRequest, "the %s is over the limit of %d bytes", q.selector.Kind, maxSelectorLength)
	case !paths.Visible(q.resource):
		// Entra would read a space as the start of a second scope.
		return badRequest("the resource %q may hold only visible ASCII characters, and no space", providers.Clip(q.resource))
	case !paths.Visible(q.selector.ID) && q.selector.Kind != byResourceID:
		// The name of a resource group may be in any script.
		return badRequest("the %s %q is not an id", q.selector.Kind, providers.Clip(q.selector.ID))
	}
	return nil
}

// checkNonce refuses what the attested document cannot carry.
func (q *query) checkNonce() *providers.Refusal {
	if len(q.nonce) > maxNonceLength || !paths.Visible(q.nonce) {
		return badRequest("the nonce %q is not valid", providers.Clip(q.nonce)).WithFix("use ten digits")
	}
	return nil
}
