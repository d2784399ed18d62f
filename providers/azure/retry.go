package azure

import (
	"cmp"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// An SDK chooses how long to keep trying from a refusal's status and Retry-After.
// Both are chosen so that it lasts as long as it would against the real service.

const (
	// transientTTL bounds how long a transient failure is remembered. Every SDK
	// pauses at least this long before its last attempt, which so reaches Azure.
	transientTTL = 2 * time.Second
	// goMaxRetryAfter is the Retry-After past which azidentity gives up at once.
	goMaxRetryAfter = 25 * time.Second
	// javascriptRetryAfter makes that SDK's three retries of a 429 last as long
	// as those of a 503.
	javascriptRetryAfter = 3 * time.Second
)

// unavailable is the refusal for a transient error of the metadata service. It
// keeps a 404 or 410, which mean an update, and which SDKs wait out for longer.
func unavailable(reason providers.Reason, got *upstream.Reply) *providers.Refusal {
	refusal := upstream.Unavailable(reason, imdsName, got)
	if got.Status == http.StatusGone || got.Status == http.StatusNotFound {
		refusal.Status = got.Status
	}
	return refusal
}

// status is that of the reply to a refused request.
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
	case !forToken && !p.isAppService(path), fromCloud(refusal) && status < http.StatusInternalServerError,
		status == http.StatusTooManyRequests, status == http.StatusMethodNotAllowed:
		return status
	case status >= http.StatusInternalServerError:
		// A 502 or 504 makes .NET's chain of credentials move on from an identity that will be back.
		return http.StatusServiceUnavailable
	}
	// A 404 or 410 would cost minutes of retries, and a 403 ends Go's chain.
	return http.StatusBadRequest
}

// fromCloud reports whether a refusal stands for a transient failure of Azure's.
func fromCloud(refusal *providers.Refusal) bool {
	return refusal.Reason == providers.ReasonCredentialUnavailable || refusal.Reason == providers.ReasonUpstreamUnavailable
}

// updating reports whether the proxy's own first read was last answered with 410.
func (m *metadata) updating() bool {
	refusal, ok := errors.AsType[*providers.Refusal](m.cache.State(read{path: instancePath, version: discoveryVersion}).Err)
	return ok && refusal.Status == http.StatusGone
}

// retryAfter is zero wherever it can be. The header replaces an SDK's back-off
// but not its count of attempts, so one second leaves azidentity 6 of its 95.
func retryAfter(r *http.Request, refusal *providers.Refusal) time.Duration {
	switch {
	case fromCloud(refusal) && refusal.RetryAfter > time.Second:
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
