package server

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/imds-proxy/imds-proxy/providers"
)

type metrics struct {
	requests *prometheus.CounterVec
	// answered is the series of requests with status 200. It is kept here because a lookup for each
	// request is slow.
	answered prometheus.Counter
	duration prometheus.Histogram
	refusals *prometheus.CounterVec
}

func newMetrics(registry prometheus.Registerer, peers *peerTable) *metrics {
	with := promauto.With(registry)
	m := &metrics{
		requests: with.NewCounterVec(prometheus.CounterOpts{
			Name: "imds_proxy_requests_total",
			Help: "Requests from pods, by the status of the reply.",
		}, []string{"code"}),
		duration: with.NewHistogram(prometheus.HistogramOpts{
			Name:    "imds_proxy_request_duration_seconds",
			Help:    "Time taken to answer a pod.",
			Buckets: []float64{.0001, .001, .01, .05, .1, .25, .5, 1, 5},
		}),
		refusals: with.NewCounterVec(prometheus.CounterOpts{
			Name: "imds_proxy_refusals_total",
			Help: "Requests refused, by reason.",
		}, []string{"reason"}),
	}
	m.answered = m.requests.WithLabelValues(strconv.Itoa(http.StatusOK))
	// A series that starts at zero shows its first refusal as an increase.
	for _, reason := range providers.Reasons() {
		m.refusals.WithLabelValues(string(reason))
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "imds_proxy_connections",
		Help: "Open connections from pods.",
	}, func() float64 { return float64(peers.connections()) })
	return m
}

func (m *metrics) observe(status int, took time.Duration) {
	if status == http.StatusOK {
		m.answered.Inc()
	} else {
		m.requests.WithLabelValues(strconv.Itoa(status)).Inc()
	}
	m.duration.Observe(took.Seconds())
}
