package daemon

import (
	"context"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// newFence returns nil if neither of its mechanisms is wanted.
func (d *Daemon) newFence() *fence.Fence {
	repairs := promauto.With(d.registry).NewCounter(prometheus.CounterOpts{
		Name: "imds_proxy_intercept_repairs_total",
		Help: "Times that something else's change to the node's fence was undone.",
	})
	if !d.cfg.Intercept && !d.cfg.UplinkGuard {
		return nil
	}
	return fence.New(fence.Config{Table: d.cfg.Intercept, UplinkGuard: d.cfg.UplinkGuard, Logger: d.log, OnRepair: repairs.Inc, Health: &d.health})
}

// closeNode installs the fence on a node that has neither one nor a running proxy.
func (d *Daemon) closeNode(ctx context.Context) {
	if d.fence == nil {
		return
	}
	found, err := fence.Inspect()
	if err != nil {
		return // keepFence meets the same error, and reports it
	}
	if d.early.closed = found.ClosedAt; found.Closes() || d.cfg.StateDir.InUse(ctx) {
		return
	}
	if d.fence.Install() == nil {
		d.early.closed = time.Now()
		d.log.Info("closed the node, which had no rules: pods no longer reach the real metadata service")
	}
}

// keepFence closes tried after its first attempt to install the fence, and then repairs
// it until ctx ends. The process is unready for as long as that fails.
func (d *Daemon) keepFence(ctx context.Context, tried chan<- struct{}) {
	if d.fence == nil {
		close(tried)
		return
	}
	if err := d.fence.Install(); err != nil {
		d.log.Error("pods cannot be kept from the real metadata service", zap.Error(err))
	}
	close(tried)
	d.fence.Run(ctx)
}

func (d *Daemon) fenceStatus() report.InterceptStatus {
	switch {
	case d.fence == nil:
		return report.InterceptStatus{}
	case d.released.Err() != nil:
		return report.InterceptStatus{Fault: "the rules were removed on request; restart the proxy to put them back"}
	}
	return d.fence.Status()
}

// lacksFence reports whether the node should be closed, and is not.
func (d *Daemon) lacksFence() bool { return d.fence != nil && !d.fenceStatus().Intact }

// withFateOfPods adds what a proxy that gives up leaves behind.
func withFateOfPods(cause error) error {
	if found, err := fence.Inspect(); err != nil || !found.Closes() {
		return fmt.Errorf("%w\nthe node is open: no rules are installed, so pods reach the real metadata service", cause)
	}
	return fmt.Errorf("%w\nthe node is closed: the rules are installed, so pods get no answer at the metadata address until a proxy runs; "+
		"'imds-proxy intercept remove' opens it", cause)
}
