package daemon

import (
	"cmp"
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

	"github.com/imds-proxy/imds-proxy/proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/internal/policy"
	"github.com/imds-proxy/imds-proxy/proxy/internal/report"
	"github.com/imds-proxy/imds-proxy/proxy/podnet"
)

const (
	// settleTime is how long a pod and its namespace may lack each other. The API
	// server, the mount and the CNI record all appear at different moments.
	settleTime = 5 * time.Second
	// settlePoll is how often they are looked for meanwhile. Nothing announces a record.
	settlePoll = 200 * time.Millisecond

	noNamespace = "no CNI record leads from it to a mounted network namespace; check --cni-cache-dir and --netns-dir"
)

// podNetwork keeps the listeners in pods in step with the policy, and names the
// pods that they do not serve.
type podNetwork struct {
	*podnet.Network
	d *Daemon
	// kubernetes is nil for static callers.
	kubernetes *podnet.Kubernetes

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
		Callers:      podnet.NewStatic(d.cfg.StateDir, d.log),
		Serve:        func(listener net.Listener, ns *podnet.Namespace) { d.server.Serve(listener, ns) },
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
	}
	n.Network = podnet.New(cfg)
	return n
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
	if n.kubernetes == nil {
		if len(residents) > 0 {
			return nil
		}
		return err
	}
	if err := n.kubernetes.CacheFault(); err != nil {
		return err
	}
	running := n.d.pods.store.Running()
	if len(running) == 0 || slices.ContainsFunc(residents, func(r podnet.Resident) bool { return r.Unknown == nil }) {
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
		last = n.takeCensus(residents, last)

		var poll <-chan time.Time
		if last.settling {
			poll = time.After(settlePoll)
		} else if len(last.unserved) > 0 {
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

// census is what one look at the node's pods found.
type census struct {
	// found holds the UIDs of the pods that have been seen in a namespace. Such a pod
	// loses that namespace, when it ends, before the API server says so.
	found map[string]bool
	// alone holds when each pod or namespace was first seen without the other.
	alone    map[string]time.Time
	settling bool
	unserved map[string]string
}

// takeCensus reports each pod that has newly turned out not to be served.
func (n *podNetwork) takeCensus(residents []podnet.Resident, last census) census {
	now := census{found: map[string]bool{}, alone: map[string]time.Time{}, unserved: map[string]string{}}
	settled := func(key string) bool {
		now.alone[key] = cmp.Or(last.alone[key], time.Now())
		waiting := time.Since(now.alone[key]) < settleTime
		now.settling = now.settling || waiting
		return !waiting
	}
	var list []report.UnservedPod
	unserved := func(name string, caller policy.Caller, reason string) {
		now.unserved[name], list = reason, append(list, report.UnservedPod{Pod: name, Reason: reason})
		if last.unserved[name] != reason {
			n.d.log.Error("cannot serve a pod", zap.String("pod", name), zap.String("reason", reason))
			n.d.broker.RaiseUnserved(caller.Identity(), reason)
		}
	}
	for _, r := range residents {
		if r.Unknown != nil {
			settled(r.Namespace.ID())
		} else if r.Caller.Pod != nil {
			now.found[r.Caller.Pod.UID] = true
		}
		if fault := r.Namespace.Fault(); fault != nil {
			unserved(r.String(), r.Caller, fault.Error())
		}
	}
	if n.d.pods != nil {
		for _, pod := range n.d.pods.store.Running() {
			if now.found[pod.UID] = now.found[pod.UID] || last.found[pod.UID]; !now.found[pod.UID] && settled(pod.UID) {
				unserved(pod.Namespace+"/"+pod.Name, policy.Caller{Pod: pod}, noNamespace)
			}
		}
	}
	slices.SortFunc(list, func(a, b report.UnservedPod) int { return strings.Compare(a.Pod, b.Pod) })
	n.unserved.Store(&list)
	return now
}
