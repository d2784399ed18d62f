package server

import (
	"net/http"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// What one caller may hold. Each is well above what any SDK needs.
const (
	maxCallerConnections = 512
	// Once the node has crowdedConnections, more go only to callers that hold fewer
	// than fairConnections, so that a few pods cannot lock out the others. The
	// memory budget bounds the total.
	crowdedConnections = 2048
	fairConnections    = 16

	// A caller that keeps sending after it was limited gets its refusals late,
	// which slows it down and leaves the processor to its neighbours.
	refusalRate = 200 // a second
	// spareAccepts is how many more connections than requests a caller may open in a
	// second. Without a limit, connections that send nothing could use up the processor.
	spareAccepts = 600
)

// limit refuses a caller that has too many connections or asks too often.
func (s *Server) limit(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := connOf(w)
		refusal := c.excess
		if refusal == nil {
			refusal = s.overRate(c.account, c.started)
		}
		if refusal == nil {
			next.ServeHTTP(w, r)
			return
		}
		s.pace(c.account)
		s.refuse(w, r, refusal)
	})
}

// pace queues the refusals of a caller that keeps passing limits. Each holds one of its
// connections, so the limit on those keeps the wait under three seconds.
func (s *Server) pace(a *account) {
	time.Sleep(a.refusals.Reserve().Delay())
	s.cfg.Yield()
}

func (s *Server) overRate(a *account, now time.Time) *providers.Refusal {
	if a.requests == nil || a.requests.AllowN(now, 1) {
		return nil
	}
	refusal := providers.Refuse(providers.ReasonLimit, http.StatusTooManyRequests,
		"the caller is over its rate limit of %d requests a second", s.cfg.RateLimit)
	refusal.Fix = "reuse one SDK client, which caches its credentials, or raise --pod-rate-limit"
	refusal.RetryAfter = time.Second
	return refusal
}

// overConnections judges a new connection by how many its caller and the node
// already hold.
func overConnections(caller, node int) *providers.Refusal {
	var refusal *providers.Refusal
	switch {
	case caller >= maxCallerConnections:
		refusal = providers.Refuse(providers.ReasonLimit, http.StatusTooManyRequests,
			"the caller is over its limit of %d connections", maxCallerConnections)
	case node >= crowdedConnections && caller >= fairConnections:
		refusal = providers.Refuse(providers.ReasonLimit, http.StatusTooManyRequests,
			"the node has %d connections open; from %d on, a caller may hold only %d", node, crowdedConnections, fairConnections)
	default:
		return nil
	}
	refusal.Fix = "close connections that are not in use"
	refusal.RetryAfter = time.Second
	return refusal
}
