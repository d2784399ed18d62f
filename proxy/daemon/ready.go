package daemon

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// awaitReadiness passes the process's milestones in their order.
func (d *Daemon) awaitReadiness(ctx context.Context) error {
	// Metadata can be served even if the node's description could not be read.
	if !d.opened.Await(ctx) || !d.policies.loaded.Await(ctx) || (d.pods != nil && !d.pods.store.Tried.Await(ctx)) {
		return nil
	}
	if d.pods != nil {
		d.pods.store.Restore(d.remembered)
		d.remembered = nil
	}
	d.decidable.Reach()
	if !d.broker.AwaitDiscovery(ctx) || (d.pods != nil && !d.pods.store.Synced.Await(ctx)) {
		return nil
	}
	if d.network != nil && (!d.network.kernelWorks.Await(ctx) || !d.network.await(ctx, d.network.checkRunningPods)) {
		return nil
	}
	d.servable.Store(true)
	if d.succeeds {
		d.finishSuccession(ctx)
	}
	d.prepared.Reach()
	if !d.serving.Await(ctx) {
		return nil
	}
	for d.lacksFence() {
		if !lifecycle.Sleep(ctx, 100*time.Millisecond) {
			return nil
		}
	}
	d.log.Info("ready")
	if d.pods != nil {
		d.pods.liftTaint(ctx)
	}
	return nil
}

// Readiness says whether pods are being answered. An outage of the cloud or the
// API server does not end it, since known pods are still served.
func (d *Daemon) Readiness() report.Readiness {
	var waiting []string
	lacks := func(what string, lacking bool) {
		if lacking {
			waiting = append(waiting, what)
		}
	}
	node, _ := d.broker.Nodes()
	lacks("the metadata service", node == nil)
	lacks("a valid policy", !d.policies.loaded.Reached())
	lacks("the API server's list of pods", d.pods != nil && !d.pods.store.Synced.Reached())
	lacks("a readable CNI cache", d.callersStatus().CacheFault != "")
	lacks("the interception rules", d.lacksFence())
	lacks("its turn at the sockets", !d.active.Load())
	lacks("a way into pods' network namespaces", d.network != nil && (*d.network.fault.Load() != "" || len(waiting) == 0 && !d.servable.Load()))
	lacks("its search for pods that ran before the rules", len(waiting) == 0 && d.fence != nil && !d.early.named.Load())
	return report.Readiness{Instance: d.cfg.Instance, Ready: len(waiting) == 0, Waiting: waiting}
}

func (d *Daemon) notReady() error {
	return errors.New("imds-proxy is starting, and waits for " + strings.Join(d.Readiness().Waiting, ", "))
}
