package daemon

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// maxTaintDelay limits the back-off while the start-up taint cannot be lifted.
const maxTaintDelay = 30 * time.Second

// KubernetesConfig holds the settings of --callers kubernetes.
type KubernetesConfig struct {
	Kubeconfig   string
	NodeName     string
	CNICacheDir  string
	StartupTaint string
}

// prefetchForPods tells the broker which pods are on the node, whenever they change.
func (d *Daemon) prefetchForPods(ctx context.Context) {
	for d.pods.Tried.Await(ctx) && ctx.Err() == nil {
		next, present := d.pods.Next(), d.pods.Pods()
		callers := make([]policy.Caller, len(present))
		for i, pod := range present {
			callers[i].Pod = pod
		}
		d.broker.Retain(callers)
		select {
		case <-next:
			lifecycle.Debounce(ctx)
		case <-ctx.Done():
		}
	}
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

func (d *Daemon) liftTaint(ctx context.Context) {
	key := d.cfg.Kubernetes.StartupTaint
	lifted := lifecycle.Retry(ctx, maxTaintDelay, func() error { return d.kube.LiftTaint(ctx, key) }, func(err error) {
		d.log.Error("cannot lift the start-up taint; trying again", zap.String("taint", key), zap.Error(err))
	})
	d.taintPending.Store(!lifted)
}
