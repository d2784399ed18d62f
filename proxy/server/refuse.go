package server

import (
	"net/http"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	reasonHeader = "X-Imds-Proxy-Reason"
	// repeatInterval is how often the count of a repeated refusal is logged.
	repeatInterval = time.Minute
	maxLoggedPath  = 256
	maxLoggedText  = 2048
)

// refuse ends a request that the server itself turns down.
func (s *Server) refuse(w http.ResponseWriter, r *http.Request, refusal *providers.Refusal) {
	s.respond(w, r, s.cfg.Broker.Refuse(r, connOf(w).peer, refusal))
}

// count is the one place where a refusal becomes a log line and a count.
func (s *Server) count(a *account, outcome broker.Outcome, request string) {
	s.metrics.refusals.WithLabelValues(string(outcome.Refusal.Reason)).Inc()
	for _, refused := range a.journal.refused(outcome.Access, request, outcome.Refusal, func() { s.logRepeats(a) }) {
		s.logRefusal(refused)
	}
}

func (s *Server) logRepeats(a *account) {
	for _, refused := range a.journal.repeats() {
		s.logRefusal(refused)
	}
}

func (s *Server) logRefusal(refused Refused) {
	level := zap.WarnLevel
	if refused.Reason == providers.ReasonProbe {
		level = zap.InfoLevel
	}
	s.audit.Log(level, "refused", append(callerFields(refused.access),
		optional("identity", refused.Identity),
		optional("request", refused.Request),
		zap.String("reason", string(refused.Reason)),
		zap.String("cause", refused.Message),
		optional("fix", refused.Fix),
		zap.Int("count", refused.unlogged),
	)...)
	if s.cfg.OnRefusal != nil {
		s.cfg.OnRefusal(refused.access.Caller, &refused.Refusal)
	}
}

// Refused is an entry of the journal.
type Refused struct {
	report.Refused
	access   *providers.Access
	unlogged int
}

// Refusals lists a peer's recent refusals, newest first.
func (s *Server) Refusals(peer broker.Peer) []report.Refused {
	if a, ok := s.accounts.find(peer); ok {
		return a.journal.recent()
	}
	return nil
}

// Addresses lists those that have called a plain listener, least recent first.
func (s *Server) Addresses() (addrs []netip.Addr) {
	for _, a := range s.accounts.all() {
		if addr, ok := a.peer.(broker.Address); ok {
			addrs = append(addrs, netip.Addr(addr))
		}
	}
	return addrs
}
