package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// settleTime is how long a pod and its namespace may lack each other. The API
	// server, the mount and the CNI record all appear at different moments.
	settleTime = 5 * time.Second
	// endTime is how long a pod that has lost its namespace is taken to be ending.
	endTime = time.Minute
	// settlePoll is how often they are looked for meanwhile. Nothing announces a record.
	settlePoll = 200 * time.Millisecond

	noNamespace = "no CNI record leads from it to a mounted network namespace; recreate the pod or, if others share this fault, check --cni-cache-dir and --netns-dir"
)

// podNetwork keeps the listeners in pods in step with the policy, and names the
// pods that they do not serve.
type podNetwork struct {
	*podnet.Network
	d *Daemon
	// One of these is set.
	kubernetes *podnet.Kubernetes
	static     *podnet.Static

	kernelWorks *lifecycle.Milestone
	// fault is why the start is held up, if it is.
	fault    atomic.Pointer[string]
	unserved atomic.Pointer[[]report.UnservedPod]
}

func newPodNetwork(d *Daemon) *podNetwork {
	n := &podNetwork{d: d, kernelWorks: lifecycle.NewMilestone()}
	n.fault.Store(new(""))
	n.unserved.Store(new([]report.UnservedPod))
	cfg := podnet.Config{
		Dirs:         d.cfg.NetnsDirs,
		Serve:        n.serve,
		Disconnect:   func(ns *podnet.Namespace) { d.server.Disconnect(ns) },
		ServesNested: d.broker.ServesNested,
		OnRepair: promauto.With(d.registry).NewCounter(prometheus.CounterOpts{
			Name: "imds_proxy_pod_rule_repairs_total",
			Help: "Times that a pod's change to the rules in its own network namespace was undone.",
		}).Inc,
		Logger: d.log,
	}
	if d.pods != nil {
		n.kubernetes = podnet.NewKubernetes(d.pods.store, d.cfg.Kubernetes.CNICacheDir)
		cfg.Callers = n.kubernetes
	} else {
		n.static = podnet.NewStatic(d.cfg.StateDir, d.log)
		cfg.Callers = n.static
	}
	n.Network = podnet.New(cfg)
	return n
}

func (n *podNetwork) serve(listener net.Listener, ns *podnet.Namespace, nested bool) {
	var peer broker.Peer = ns
	if nested {
		peer = broker.Nested{Peer: ns}
	}
	n.d.server.Serve(listener, peer)
}

func (n *podNetwork) status() *report.PodNetworkStatus {
	return &report.PodNetworkStatus{Entered: n.Entered(), Fault: *n.fault.Load(), Unserved: *n.unserved.Load()}
}

// await holds up the start until a check passes, and reports whether it did before ctx ended.
func (n *podNetwork) await(ctx context.Context, check func() error) bool {
	defer n.fault.Store(new(""))
	return lifecycle.Retry(ctx, time.Second, check, func(err error) {
		n.fault.Store(new(err.Error()))
		n.d.log.Error("cannot serve pods; trying again", zap.Error(err))
	})
}

// checkKernel waits for nothing else, since it also loads the modules that the first pod needs.
func (n *podNetwork) checkKernel(ctx context.Context) error {
	if n.await(ctx, podnet.CheckKernel) {
		n.kernelWorks.Reach()
	}
	return nil
}

// checkRunningPods fails if pods are running and this process could serve none of
// them. A process that is already running then serves them better.
func (n *podNetwork) checkRunningPods() error {
	residents, err := n.Survey()
	if n.static != nil {
		if len(residents) > 0 || err == nil && !n.static.AnyRunning() {
			return nil
		}
	} else if fault := n.kubernetes.CacheFault(); fault != nil {
		return fault
	} else if len(n.d.pods.store.Running()) == 0 || slices.ContainsFunc(residents, func(r podnet.Resident) bool { return r.Unknown == nil }) {
		return nil
	}
	switch {
	case err != nil:
	case len(residents) == 0:
		err = fmt.Errorf("no network namespace is mounted in %s; set --netns-dir", strings.Join(n.d.cfg.NetnsDirs, " or "))
	default:
		err = errors.New("no record in the CNI cache leads from one of them to a mounted network namespace; check --cni-cache-dir and --netns-dir")
	}
	return fmt.Errorf("none of the node's running pods can be served: %w", err)
}

// run enters pods until ctx ends. It calls entered once those that were running have been.
func (n *podNetwork) run(ctx context.Context, entered func()) error {
	ctx, stop := context.WithCancel(ctx)
	var following sync.WaitGroup
	defer following.Wait()
	defer stop()
	return n.Run(ctx, func() {
		entered()
		following.Go(func() { n.follow(ctx) })
	})
}

// follow looks at every namespace again whenever one of them, a pod or the policy changes.
func (n *podNetwork) follow(ctx context.Context) {
	var last census
	for n.d.decidable.Await(ctx) && ctx.Err() == nil {
		var nextPod <-chan struct{}
		if n.d.pods != nil {
			nextPod = n.d.pods.store.Next()
		}
		nextNamespace, nextPolicy := n.Next(), n.d.policies.changed.Next()
		residents := n.Residents()
		n.Review(residents)
		if n.kubernetes == nil {
			containers := make([]policy.Caller, len(residents))
			for i, r := range residents {
				containers[i] = r.Caller
			}
			n.d.broker.KeepDecisions(containers)
		}
		last = n.takeCensus(residents, last)

		var poll <-chan time.Time
		if last.settling {
			poll = time.After(settlePoll)
		} else if len(last.alone) > 0 && n.kubernetes != nil {
			poll = time.After(settleTime)
		}
		select {
		case <-ctx.Done():
		case <-nextNamespace:
		case <-nextPod:
		case <-nextPolicy:
		case <-poll:
		}
		lifecycle.Gather(ctx)
	}
}
