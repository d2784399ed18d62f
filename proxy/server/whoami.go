package server

import (
	"context"
	"net/http"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/share"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// A report costs far more than any other answer, so each tenant has one built at a time.
const (
	podReportRate    = 20
	tenantReportRate = 50
	// reportTimeout is how long a request waits for its turn.
	reportTimeout = 3 * time.Second
	// reportCost is the memory that building the largest report takes.
	reportCost = 1 << 20
)

var (
	podReports = share.Limit{PerSecond: podReportRate, Burst: podReportRate, InFlight: 1}
	// The burst lets each pod of a full node ask at once.
	tenantReports = share.Limit{PerSecond: tenantReportRate, Burst: 256, InFlight: 1}

	overReports = overLimit("call whoami less often",
		"whoami is limited to %d calls a second for a caller, and %d for its namespace", podReportRate, tenantReportRate)
)

// whoAmI builds a caller's report, within the caller's and the tenant's shares of time and memory.
func (c *conn) whoAmI(r *http.Request) broker.Outcome {
	outcome, refusal := c.buildReport(r)
	if refusal != nil {
		return c.refuseSlowly(r, refusal)
	}
	outcome.Reply = withHeader(outcome.Reply, report.VersionHeader, c.server.cfg.Version)
	return outcome
}

func (c *conn) buildReport(r *http.Request) (broker.Outcome, *providers.Refusal) {
	c.server.peers.findTenant(c.state, reportCost)
	ctx, cancel := context.WithTimeout(c.ctx, reportTimeout)
	defer cancel()
	// The pod's share comes first, so that a pod has only one place in its tenant's line.
	releasePod, err := c.server.podReports.Take(ctx, c.peer.ID())
	if err != nil {
		return broker.Outcome{}, overReports
	}
	defer releasePod()
	releaseTenant, err := c.server.tenantReports.Take(ctx, c.state.tenant.Load().name)
	if err != nil {
		return broker.Outcome{}, overReports
	}
	defer releaseTenant()

	// The reservation ends when the reply is counted in its place.
	c.memory.request += reportCost
	defer func() { c.memory.request -= reportCost }()
	if refusal := c.memory.update(); refusal != nil {
		return broker.Outcome{}, refusal
	}
	return c.server.cfg.Broker.WhoAmI(r, c.peer, &c.state.journal), nil
}
