package daemon

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// These are the outcomes of a call, as the outcome label spells them.
const (
	outcomeOK          = "ok"
	outcomeRefused     = "refused"
	outcomeThrottled   = "throttled"
	outcomeError       = "error"
	outcomeUnreachable = "unreachable"
)

// upstreams observes the calls that providers make, for the metrics and for status.
type upstreams struct {
	logger   *zap.Logger
	calls    *prometheus.CounterVec
	duration *prometheus.HistogramVec

	mu     sync.Mutex
	health map[providers.Service]report.UpstreamStatus
}

func newUpstreams(registry prometheus.Registerer, logger *zap.Logger) *upstreams {
	with := promauto.With(registry)
	u := &upstreams{
		logger: logger,
		health: map[providers.Service]report.UpstreamStatus{},
		calls: with.NewCounterVec(prometheus.CounterOpts{
			Name: "imds_proxy_upstream_requests_total",
			Help: "Calls to the metadata service and the token services, by outcome.",
		}, []string{"service", "outcome"}),
		duration: with.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "imds_proxy_upstream_request_duration_seconds",
			Help:    "Time taken by calls to the metadata service and the token services.",
			Buckets: []float64{.005, .025, .1, .25, .5, 1, 2.5, 10},
		}, []string{"service"}),
	}
	// Every series starts at zero, so that a rate includes its first call.
	for _, service := range []providers.Service{providers.ServiceIMDS, providers.ServiceSTS, providers.ServiceEntra, providers.ServiceGCPSTS, providers.ServiceGCPIAM} {
		u.duration.WithLabelValues(string(service))
		for _, outcome := range []string{outcomeOK, outcomeRefused, outcomeThrottled, outcomeError, outcomeUnreachable} {
			u.calls.WithLabelValues(string(service), outcome)
		}
	}
	return u
}

// Observe counts a call, and logs when a service fails or recovers.
func (u *upstreams) Observe(service providers.Service, status int, took time.Duration, err error) {
	outcome := outcomeOf(status, err)
	u.calls.WithLabelValues(string(service), outcome).Inc()
	u.duration.WithLabelValues(string(service)).Observe(took.Seconds())

	u.mu.Lock()
	defer u.mu.Unlock()
	before, seen := u.health[service]
	now := before
	now.Service, now.Healthy = service, outcome == outcomeOK || outcome == outcomeRefused
	now.Calls++
	if now.Healthy {
		now.LastSuccess = time.Now()
	} else {
		now.Failures++
		now.LastFailure, now.LastError = time.Now(), fmt.Sprintf("%d %s", status, http.StatusText(status))
		if err != nil {
			now.LastError = err.Error()
		}
	}
	u.health[service] = now

	switch {
	case !now.Healthy && (before.Healthy || !seen):
		u.logger.Warn("upstream is failing", zap.String("service", string(service)), zap.String("error", now.LastError))
	case now.Healthy && seen && !before.Healthy:
		u.logger.Info("upstream answers again", zap.String("service", string(service)))
	}
}

func outcomeOf(status int, err error) string {
	switch {
	case err != nil:
		return outcomeUnreachable
	case status == http.StatusTooManyRequests:
		return outcomeThrottled
	case status >= http.StatusInternalServerError, status == http.StatusGone:
		return outcomeError
	case status >= http.StatusMultipleChoices && status != http.StatusNotFound:
		return outcomeRefused
	default: // a 404 is the answer for an item that does not exist yet
		return outcomeOK
	}
}

// status describes each service that has been called.
func (u *upstreams) status() []report.UpstreamStatus {
	u.mu.Lock()
	defer u.mu.Unlock()
	health := slices.AppendSeq([]report.UpstreamStatus{}, maps.Values(u.health))
	slices.SortFunc(health, func(a, b report.UpstreamStatus) int { return strings.Compare(string(a.Service), string(b.Service)) })
	return health
}
