package server

import (
	"net/http"
	"time"

	"github.com/go-chi/chi/v5"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// newRouter routes the proxy's own paths, and sends every other method and path to
// the broker. The clouds read paths more loosely than any router, so each provider
// parses them by its cloud's rules.
func (s *Server) newRouter() http.Handler {
	router := chi.NewRouter()
	router.Use(s.limit)
	router.NotFound(s.answer)
	router.MethodNotAllowed(s.answer)
	router.HandleFunc("/imds-proxy", s.noSuchRoute)
	router.HandleFunc("/imds-proxy/*", s.noSuchRoute)
	router.Get(report.WhoAmIPath, s.whoAmI)
	router.Get(report.WhoAmIPath+"/", s.whoAmI)
	router.Get(report.PingPath, ping)
	return router
}

func (s *Server) answer(w http.ResponseWriter, r *http.Request) {
	s.respond(w, r, s.cfg.Broker.Answer(r, connOf(w).peer))
}

func (s *Server) whoAmI(w http.ResponseWriter, r *http.Request) {
	w.Header().Set(report.VersionHeader, s.cfg.Version)
	s.respond(w, r, s.cfg.Broker.WhoAmI(r, connOf(w).peer, connOf(w)))
}

func ping(w http.ResponseWriter, _ *http.Request) {
	c := connOf(w)
	c.Set(http.StatusOK, nil, []byte(c.peer.ID()))
}

func (s *Server) noSuchRoute(w http.ResponseWriter, r *http.Request) {
	s.refuse(w, r, providers.Refuse(providers.ReasonBadRequest, http.StatusNotFound, "imds-proxy has no such route").
		WithFix("send GET %s", report.WhoAmIPath))
}

// respond accounts for an outcome, and makes it the reply.
func (s *Server) respond(w http.ResponseWriter, r *http.Request, outcome broker.Outcome) {
	c, reply := connOf(w), outcome.Reply
	if c.ctx.Err() != nil {
		return // it was aborted, which is accounted for, and the provider would blame the cloud
	}
	if outcome.Refusal != nil {
		// The query is left out: a client might put anything there.
		s.count(c.account, outcome, report.Truncate(r.Method+" "+r.URL.EscapedPath(), maxLoggedPath))
		w.Header().Set(reasonHeader, string(outcome.Refusal.Reason))
	} else if reply.Disclosure != nil {
		s.logDisclosure(c.account, outcome.Access, reply.Disclosure)
	}
	c.Set(reply.Status, reply.Header, reply.Body)
	s.metrics.observe(reply.Status, time.Since(c.started))
}

// Disclosed is part of broker.History.
func (c *conn) Disclosed(identity, resource string) bool {
	return c.account.journal.hasDisclosed(identity, resource)
}

// Refusals is part of broker.History.
func (c *conn) Refusals() []report.Refused { return c.account.journal.recent() }
