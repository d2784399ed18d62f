package daemon

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/doctor"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// The checks read every rule on the node, so they soon slow to checkInterval. The
// first come quickly, since a booting node starts its network plugin at about that time.
const (
	firstCheckInterval = 5 * time.Second
	checkInterval      = 5 * time.Minute
)

// checks repeats doctor's checks of the interception, which something installed
// after the proxy can break, such as eBPF routing.
type checks struct {
	d *Daemon

	findings atomic.Pointer[[]report.Finding]
}

func (c *checks) latest() []report.Finding {
	if findings := c.findings.Load(); findings != nil {
		return *findings
	}
	return nil
}

func (c *checks) run(ctx context.Context) error {
	if !c.d.cfg.Intercept || !c.d.serving.Await(ctx) {
		return nil
	}
	for pause := firstCheckInterval; ctx.Err() == nil; pause = min(4*pause, checkInterval) {
		if c.d.active.Load() {
			c.check(ctx)
		}
		lifecycle.Sleep(ctx, pause)
	}
	return nil
}

func (c *checks) check(ctx context.Context) {
	cfg := doctor.Config{Intercept: true, Proxy: &report.Status{Intercept: c.d.fenceStatus()}}
	before, findings := c.latest(), doctor.Interception(ctx, cfg)
	c.findings.Store(&findings)
	for _, finding := range findings {
		known := slices.ContainsFunc(before, func(f report.Finding) bool { return f.Check == finding.Check && f.Result == finding.Result })
		if finding.Result == report.Failure && !known && ctx.Err() == nil {
			c.d.log.Error("a check of the interception fails; 'imds-proxy doctor' gives the fix",
				zap.String("check", finding.Check), zap.String("finding", finding.Summary))
		}
	}
}
