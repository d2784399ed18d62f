// Package server holds pods' connections: it keeps each caller to its limits, hands
// its requests to the broker, and accounts for what was disclosed or refused.
package server

import (
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
)

const (
	// idleGrace is how long a drain leaves a kept-alive connection to send one
	// more request and be told to close: closing it first could lose a request.
	idleGrace = 2 * time.Second
	// drainTimeout is how long a drain then waits for requests in progress.
	drainTimeout = 20 * time.Second
)

// Config holds a server's settings.
type Config struct {
	Broker *broker.Broker
	// Version goes into the replies of the proxy's own routes.
	Version string
	// RateLimit is the requests a second that one caller may send. 0: no limit.
	RateLimit int
	// OnRefusal, if set, hears of each refusal that is logged. It must not block.
	OnRefusal func(providers.Caller, *providers.Refusal)
	// Yield, if set, is called before each piece of work for a caller. It blocks while more urgent work is done.
	Yield  func()
	Logger *zap.Logger
	// Registry may be nil.
	Registry prometheus.Registerer
}

// Server answers pods.
type Server struct {
	cfg      Config
	router   http.Handler
	accounts *accounts
	// leaving holds a place for each connection that was turned away.
	leaving  chan struct{}
	metrics  *metrics
	audit    *zap.Logger
	retiring atomic.Bool
}

// New makes a server.
func New(cfg Config) *Server {
	if cfg.Yield == nil {
		cfg.Yield = func() {}
	}
	s := &Server{
		cfg: cfg, accounts: newAccounts(cfg.RateLimit), audit: cfg.Logger.Named("audit"),
		leaving: make(chan struct{}, maxLeaving),
	}
	s.metrics = newMetrics(cfg.Registry, s.accounts)
	s.router = s.newRouter()
	return s
}

// SetRetiring says whether each connection is told to close with its next reply.
func (s *Server) SetRetiring(retiring bool) { s.retiring.Store(retiring) }

// Drain lets the connections of a retiring server finish, for a bounded time, and
// then forgets its peers. It returns early if the server stops retiring.
func (s *Server) Drain() {
	for start := time.Now(); s.retiring.Load(); time.Sleep(5 * time.Millisecond) {
		open, waited := s.accounts.allConns(), time.Since(start)
		overdue := waited > idleGrace+drainTimeout
		if overdue {
			s.cfg.Logger.Warn("closing connections whose requests did not finish", zap.Int("connections", len(open)))
		}
		if overdue || len(open) == 0 {
			for _, c := range open {
				c.abort()
			}
			for _, a := range s.accounts.all() {
				s.accounts.drop(a.peer)
				s.logRepeats(a)
			}
			return
		}
		for _, c := range open {
			if waited > idleGrace && !c.busy() {
				c.socket.interrupt()
			}
		}
	}
}

// Disconnect aborts a peer's connections, logs the refusals that were so far only
// counted, and forgets it. An open connection would keep a pod's namespace alive.
func (s *Server) Disconnect(peer broker.Peer) {
	if a, ok := s.accounts.find(peer); ok {
		defer s.logRepeats(a)
	}
	for _, c := range s.accounts.drop(peer) {
		c.abort()
	}
}
