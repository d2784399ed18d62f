package daemon

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// maxRemoteConns is how many connections from other addresses the admin port keeps at a
// time. Pods may be able to reach the port, and parsing a request can take half a megabyte.
const maxRemoteConns = 12

// adminRoutes serves the admin port. Pods may be able to reach it, so it names no pod
// and no identity.
func (d *Daemon) adminRoutes() http.Handler {
	router := chi.NewRouter()
	router.Get("/healthz", probe("stuck ", d.health.Stuck))
	router.Get("/readyz", probe("waiting for ", func() []string { return d.readiness().Waiting }))
	// A compressor's buffers would cost a megabyte on every node to save a few
	// kilobytes a scrape.
	router.Method(http.MethodGet, "/metrics",
		promhttp.HandlerFor(d.registry, promhttp.HandlerOpts{DisableCompression: true, MaxRequestsInFlight: 8}))
	return router
}

// probe makes a health check that fails, and says why, while there are problems.
func probe(prefix string, problems func() []string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if found := problems(); len(found) > 0 {
			http.Error(w, prefix+strings.Join(found, ", "), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

// serveHTTP answers until the listener is closed. Requests that were accepted finish on their own.
func serveHTTP(listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler: handler, ReadTimeout: 5 * time.Second, WriteTimeout: 30 * time.Second, MaxHeaderBytes: 4 << 10,
		ConnState: new(remoteConns).track,
	}
	// After a handover, a kept connection would still lead to the old process.
	server.SetKeepAlivesEnabled(false)
	if err := server.Serve(listener); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// remoteConns bounds the connections that do not come from the node itself, so kubelet's probes are
// never affected. At the limit the oldest connection is closed, since a scrape takes only a moment.
type remoteConns struct {
	mu    sync.Mutex
	conns []net.Conn
}

func (r *remoteConns) track(conn net.Conn, state http.ConnState) {
	from, isTCP := conn.RemoteAddr().(*net.TCPAddr)
	if !isTCP || from.IP.Equal(conn.LocalAddr().(*net.TCPAddr).IP) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch state {
	case http.StateNew:
		if len(r.conns) == maxRemoteConns {
			oldest := r.conns[0].(*net.TCPConn)
			_ = oldest.SetLinger(0) // otherwise the kernel would keep an unread reply
			_ = oldest.Close()
			r.conns = r.conns[1:]
		}
		r.conns = append(r.conns, conn)
	case http.StateClosed:
		r.conns = slices.DeleteFunc(r.conns, func(other net.Conn) bool { return other == conn })
	}
}
