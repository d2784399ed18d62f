package daemon

import (
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const taintPause = 30 * time.Second

// KubernetesConfig holds the settings of --callers kubernetes.
type KubernetesConfig struct {
	Kubeconfig      string
	NodeName        string
	CNICacheDir     string
	PolicyConfigMap ObjectRef
	StartupTaint    string
}

// ObjectRef names a Kubernetes object.
type ObjectRef struct{ Namespace, Name string }

func (r ObjectRef) String() string { return r.Namespace + "/" + r.Name }

// nodePods is the parts that run only in Kubernetes.
type nodePods struct {
	d            *Daemon
	client       *kube.Client
	store        *kube.Store
	taintPending atomic.Bool
}

func newPods(d *Daemon) (_ *nodePods, err error) {
	cfg, p := d.cfg.Kubernetes, &nodePods{d: d}
	p.taintPending.Store(cfg.StartupTaint != "")
	if p.client, err = kube.New(kube.Config{Kubeconfig: cfg.Kubeconfig, NodeName: cfg.NodeName, Logger: d.log}); err != nil {
		return nil, err
	}
	p.store, err = kube.NewStore(kube.StoreConfig{
		Client: p.client, AzureBindings: d.cfg.Sources.Has(policy.AADPodIdentity),
		KeepAnnotation: policy.ReadsAnnotation, KeepVariable: policy.IsTokenVariable, Logger: d.log,
	})
	return p, err
}

func (p *nodePods) run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return p.client.Run(ctx) })
	group.Go(func() error { return p.store.Run(ctx) })
	group.Go(func() error { return p.follow(ctx) })
	return group.Wait()
}

// follow tells the broker which pods there are.
func (p *nodePods) follow(ctx context.Context) error {
	for p.store.Tried.Await(ctx) && ctx.Err() == nil {
		next, present := p.store.Next(), p.store.Pods()
		callers := make([]policy.Caller, len(present))
		for i, pod := range present {
			callers[i].Pod = pod
		}
		p.d.broker.Retain(callers)
		select {
		case <-next:
			lifecycle.Gather(ctx)
		case <-ctx.Done():
		}
	}
	return nil
}

func (p *nodePods) liftTaint(ctx context.Context) {
	key := p.d.cfg.Kubernetes.StartupTaint
	if key != "" && lifecycle.Retry(ctx, taintPause, func() error { return p.client.LiftTaint(ctx, key) }, func(err error) {
		p.d.log.Error("cannot lift the start-up taint; trying again", zap.String("taint", key), zap.Error(err))
	}) {
		p.taintPending.Store(false)
	}
}
