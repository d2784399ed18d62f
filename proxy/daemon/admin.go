// This file serves the proxy's operators: health and metrics on the admin
// port, and on the control socket whatever names a pod or an identity.

package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Handler serves the admin port. Pods may be able to reach it, so it tells of
// no pod and no identity. stuck lists the loops that only a restart can help.
func Handler(stuck func() []string, readiness func() report.Readiness, metrics prometheus.Gatherer) http.Handler {
	router := chi.NewRouter()
	router.Get("/healthz", func(w http.ResponseWriter, _ *http.Request) {
		if loops := stuck(); len(loops) > 0 {
			http.Error(w, "stuck "+strings.Join(loops, " and "), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	router.Get("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		if state := readiness(); !state.Ready {
			http.Error(w, "waiting for "+strings.Join(state.Waiting, ", "), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	// A compressor's buffers would cost a megabyte on every node to save a few
	// kilobytes a scrape.
	router.Method(http.MethodGet, "/metrics",
		promhttp.HandlerFor(metrics, promhttp.HandlerOpts{DisableCompression: true, MaxRequestsInFlight: 8}))
	return router
}

// Serve answers on a listener until ctx ends, and then closes it. Requests that
// were accepted finish on their own.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler: handler, ReadTimeout: 5 * time.Second, WriteTimeout: 30 * time.Second, MaxHeaderBytes: 4 << 10,
		ConnState: new(remotes).track,
	}
	// After a handover, a kept connection would go on showing the old process.
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	if err := server.Serve(listener); ctx.Err() == nil || !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}
