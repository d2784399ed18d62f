package azure

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	contentJSON = "application/json; charset=utf-8"
	contentText = "text/plain; charset=utf-8"
)

const (
	imdsName  = "the metadata service"
	entraName = "Entra"
)

const (
	// transientTTL bounds how long a transient failure is remembered. Every SDK
	// waits at least this long before its last attempt, so that attempt reaches Azure.
	transientTTL = 2 * time.Second
	// goMaxRetryAfter is the Retry-After past which azidentity gives up at once.
	goMaxRetryAfter = 25 * time.Second
	// javascriptRetryAfter makes the JavaScript SDK's three retries of a 429 last as
	// long as its retries of a 503.
	javascriptRetryAfter = 3 * time.Second
)

// Render words a refusal as the service would: as an OAuth error on the paths of tokens,
// and in a simpler form on other paths.
func (p *provider) Render(r *http.Request, refusal *providers.Refusal) *providers.Reply {
	status := p.status(r, refusal)
	transient := status == http.StatusGone || status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable ||
		status == refusal.Status && isUpstreamFailure(refusal)

	reply := metadataError(status, refusal.Error())
	if p.Owns(r) {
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

// status picks the status of a refusal's reply. SDKs decide by the status and by Retry-After how
// long to keep trying, and should try for as long as they would against the real service.
func (p *provider) status(r *http.Request, refusal *providers.Refusal) int {
	path := paths.Clean(r.URL.Path)
	status := cmp.Or(refusal.Status, http.StatusForbidden)
	forToken := strings.EqualFold(path, tokenPath)
	switch {
	case isCertificateProbe(path):
		return http.StatusNotFound
	case forToken && !hasMetadataHeader(r) && isProbe(r):
		return http.StatusBadRequest
	case refusal.Reason == providers.ReasonNotReady && p.metadata.updating():
		return http.StatusGone
	case !forToken && !p.isAppService(path), isUpstreamFailure(refusal) && status < http.StatusInternalServerError,
		status == http.StatusTooManyRequests, status == http.StatusMethodNotAllowed:
		return status
	case status >= http.StatusInternalServerError:
		// A 502 or 504 makes .NET's chain of credentials move on from an identity that will be back.
		return http.StatusServiceUnavailable
	}
	// A 404 or 410 would cost minutes of retries, and a 403 ends Go's chain.
	return http.StatusBadRequest
}

// retryAfter is zero wherever it can be. The header replaces an SDK's back-off but not its
// number of attempts, so with a value of 1, azidentity would try for 6 seconds instead of 95.
func retryAfter(r *http.Request, refusal *providers.Refusal) time.Duration {
	switch {
	case isUpstreamFailure(refusal) && refusal.RetryAfter > time.Second:
		wait := cache.MaxRetryDelay(refusal.RetryAfter)
		if strings.Contains(r.UserAgent(), "azsdk-go-") {
			return min(wait, goMaxRetryAfter)
		}
		return wait
	case refusal.Status == http.StatusTooManyRequests && strings.Contains(r.UserAgent(), "azsdk-js-"):
		return javascriptRetryAfter // without the header it does not retry a 429
	}
	return 0
}

// isUpstreamFailure reports whether a refusal stands for a transient failure of Azure's.
func isUpstreamFailure(refusal *providers.Refusal) bool {
	return refusal.Reason == providers.ReasonCredentialUnavailable || refusal.Reason == providers.ReasonUpstreamUnavailable
}

// unavailable is the refusal for a transient error of the metadata service. It
// keeps a 404 or 410, which mean an update, and which SDKs wait out for longer.
func unavailable(reason providers.Reason, got *upstream.Reply) *providers.Refusal {
	refusal := upstream.Unavailable(reason, imdsName, got)
	if got.Status == http.StatusGone || got.Status == http.StatusNotFound {
		refusal.Status = got.Status
	}
	return refusal
}

// refused is a failure that lasts until somebody changes a setting.
func refused(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonCredentialRefused, http.StatusBadRequest, format, args...)
}

// malformedReply quotes nothing of the reply, which could hold a token.
func malformedReply(service string) *providers.Refusal {
	return providers.Refuse(providers.ReasonCredentialUnavailable, http.StatusServiceUnavailable, "%s sent a reply that holds no usable token", service)
}

func badRequest(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonBadRequest, http.StatusBadRequest, format, args...)
}

func wrongMethod(method, path, allowed string) *providers.Refusal {
	return providers.Refuse(providers.ReasonBadRequest, http.StatusMethodNotAllowed, "%q does not take %q", providers.Clip(path), providers.Clip(method)).
		WithFix("use %s", allowed)
}

// metadataError copies the service's spacing too.
func metadataError(status int, text string) *providers.Reply {
	return jsonReply(status, fmt.Appendf(nil, `{ "error": %s }`, encodeJSON(text)))
}

func jsonReply(status int, body []byte) *providers.Reply {
	return newReply(status, contentJSON, body)
}

func newReply(status int, contentType string, body []byte) *providers.Reply {
	return &providers.Reply{Status: status, Header: http.Header{"Content-Type": {contentType}}, Body: body}
}

// encodeJSON is for values whose encoding cannot fail. It leaves & alone, so that a
// URL in a refusal can be pasted.
func encodeJSON[T any](value T) []byte {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value)
	return bytes.TrimSuffix(out.Bytes(), []byte("\n"))
}
