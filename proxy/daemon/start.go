package daemon

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// maxDetectDelay limits the back-off while the node's cloud is not known.
	maxDetectDelay = 5 * time.Second
	// fenceInterval is how often a process that is otherwise ready checks whether the fence is in
	// place.
	fenceInterval = 500 * time.Millisecond
)

// runClouds finds out which cloud the node is in, and runs the providers. It lets the broker
// decide on requests as soon as it can, even before the node's description has been read.
func (d *Daemon) runClouds(ctx context.Context, settings providers.Config) error {
	var home providers.Cloud
	if !lifecycle.Retry(ctx, maxDetectDelay, func() (err error) {
		home, err = d.cfg.Clouds.Detect(ctx, settings.Upstream)
		return err
	}, func(err error) { d.log.Warn("cannot tell which cloud this is; trying again", zap.Error(err)) }) {
		return nil
	}
	// --federate may list the home cloud, so that one list serves a fleet in several clouds.
	federated := slices.DeleteFunc(slices.Clone(d.cfg.Federated), func(c providers.Cloud) bool { return c.Name == home.Name })
	if err := d.broker.Open(home, federated, settings); err != nil {
		return err
	}
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { d.broker.Run(ctx, "check --upstream, or run 'imds-proxy doctor'") })

	switch {
	case !d.policy.loaded.Await(ctx):
	case d.pods == nil:
		d.decidable.Reach()
	case d.pods.Tried.Await(ctx):
		d.restorePods()
		d.decidable.Reach()
		d.warnOfAudiences(ctx, append(providers.Clouds{home}, federated...).Audiences(settings))
	}
	return nil
}

// warnOfAudiences warns if the API server would accept a token that is minted for a cloud.
func (d *Daemon) warnOfAudiences(ctx context.Context, minted []string) {
	if len(minted) == 0 || !d.pods.Synced.Await(ctx) {
		return
	}
	var pod providers.Caller
	if present := d.pods.Pods(); len(present) > 0 {
		pod = policy.Caller{Pod: present[0]}.Identity()
	}
	switch accepted, err := d.kube.AcceptedAudiences(ctx, minted, pod); {
	case len(accepted) > 0:
		d.log.Warn("the API server accepts an audience that is minted for a cloud, so such a token also opens the cluster; 'imds-proxy doctor' gives the fix",
			zap.Strings("audiences", accepted))
	case err != nil && ctx.Err() == nil:
		d.log.Info("cannot tell whether the API server accepts a cloud's audience", zap.Error(err))
	}
}

// becomeReady takes the process through the steps of its start. It returns early only if ctx ends.
func (d *Daemon) becomeReady(ctx context.Context) {
	// The kernel is checked first, since that also loads the modules that the first pod needs.
	if d.network != nil && !d.network.retry(ctx, podnet.CheckKernel) {
		return
	}
	d.canEnterPods.Store(true)
	if !d.prepareToServe(ctx) || !d.serving.Await(ctx) {
		return
	}
	if d.fence != nil {
		d.findEarlyPods()
	}
	d.started.Reach()
	if awaitCondition(ctx, func() bool { return !d.lacksFence() }) {
		d.log.Info("ready")
	}
}

// awaitCondition polls a condition of the fence, and reports whether it held before ctx ended.
func awaitCondition(ctx context.Context, holds func() bool) bool {
	for !holds() && ctx.Err() == nil {
		lifecycle.Sleep(ctx, fenceInterval)
	}
	return ctx.Err() == nil
}

// prepareToServe reaches mayTakeOver once this process can serve pods as well as an old
// process does. It reports false if ctx ends first.
func (d *Daemon) prepareToServe(ctx context.Context) bool {
	if !d.decidable.Await(ctx) || !d.broker.AwaitDiscovery(ctx) || (d.pods != nil && !d.pods.Synced.Await(ctx)) {
		return false
	}
	if d.network != nil && !d.network.retry(ctx, d.checkRunningPods) {
		return false
	}
	if d.upgrading {
		d.prepareHandover(ctx)
	}
	d.mayTakeOver.Reach()
	return true
}

// readiness says whether pods are being answered. An outage of the cloud or of the API
// server does not make the process unready, since known pods are still served.
func (d *Daemon) readiness() report.Readiness {
	var waiting []string
	waitsFor := func(what string, missing bool) {
		if missing {
			waiting = append(waiting, what)
		}
	}
	node, _ := d.broker.Nodes()
	waitsFor("the metadata service", node == nil)
	waitsFor("a valid policy", !d.policy.loaded.Reached())
	waitsFor("the API server's list of pods", d.pods != nil && !d.pods.Synced.Reached())
	waitsFor("a readable CNI cache", d.callersStatus().CacheFault != "")
	waitsFor("the interception rules", d.lacksFence())
	waitsFor("a way into pods' network namespaces", d.network != nil && d.network.status().Fault != "")
	waitsFor("its takeover of pods' requests", !d.active.Load())
	waitsFor("the last checks of its start", len(waiting) == 0 && !d.started.Reached())
	return report.Readiness{Instance: d.cfg.Instance, Ready: len(waiting) == 0, Waiting: waiting}
}
