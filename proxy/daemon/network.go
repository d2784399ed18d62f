package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/podlog"
	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// startingTimeout is how long a running pod may lack its network namespace. The API
	// server's report, the mount and the CNI record all appear at different moments.
	startingTimeout = 5 * time.Second
	// endingTimeout is how long a pod that has lost its namespace is taken to be ending. A pod
	// loses its namespace before the API server says that it has ended.
	endingTimeout = time.Minute

	// No event announces a CNI record, so the daemon polls while a pod or a namespace lacks
	// its record. The longer nothing else has changed, the longer the interval.
	minRecordInterval = 200 * time.Millisecond
	maxRecordInterval = time.Minute

	noNamespace = "no CNI record leads from it to a mounted network namespace; recreate the pod or, if other pods have this problem too, check --cni-cache-dir and --netns-dir"
)

// podNetwork is the listeners in pods, and what the daemon has found out about them.
type podNetwork struct {
	*podnet.Network
	log *zap.Logger
	// Exactly one of kubernetes and static is set. It says which caller a network namespace belongs
	// to.
	kubernetes *podnet.Kubernetes
	static     *podnet.Static

	// problem says why the start is held up. It is empty otherwise.
	problem  atomic.Pointer[string]
	unserved atomic.Pointer[[]report.UnservedPod]
}

func (d *Daemon) newPodNetwork() *podNetwork {
	n := &podNetwork{log: d.log}
	n.problem.Store(new(""))
	n.unserved.Store(new([]report.UnservedPod))
	cfg := podnet.Config{
		Dirs:         d.cfg.NetnsDirs,
		Serve:        d.servePod,
		Disconnect:   func(ns *podnet.Namespace) { d.server.Disconnect(ns) },
		ServesNested: d.broker.ServesNested,
		OnRepair: promauto.With(d.registry).NewCounter(prometheus.CounterOpts{
			Name: "imds_proxy_pod_rule_repairs_total",
			Help: "Times that the proxy undid a pod's change to the rules in its own network namespace.",
		}).Inc,
		Logger: d.log,
	}
	if d.pods != nil {
		n.kubernetes = podnet.NewKubernetes(d.pods, d.cfg.Kubernetes.CNICacheDir)
		cfg.Callers = n.kubernetes
	} else {
		n.static = podnet.NewStatic(d.cfg.StateDir, d.log)
		cfg.Callers = n.static
	}
	n.Network = podnet.New(cfg)
	return n
}

func (d *Daemon) servePod(listener net.Listener, ns *podnet.Namespace, nested bool) {
	var peer broker.Peer = ns
	if nested {
		peer = broker.Nested{Peer: ns}
	}
	d.server.Serve(listener, peer)
}

func (n *podNetwork) status() *report.PodNetworkStatus {
	return &report.PodNetworkStatus{Entered: n.Entered(), Fault: *n.problem.Load(), Unserved: *n.unserved.Load()}
}

// retry holds up the start until a check passes. It reports false if ctx ends first.
func (n *podNetwork) retry(ctx context.Context, check func() error) bool {
	defer n.problem.Store(new(""))
	return lifecycle.Retry(ctx, time.Second, check, func(err error) {
		n.problem.Store(new(err.Error()))
		n.log.Error("cannot serve pods; trying again", zap.Error(err))
	})
}

// checkRunningPods fails if pods are running and this process could serve none of them.
// An old process should then keep them.
func (d *Daemon) checkRunningPods() error {
	residents, err := d.network.Survey()
	if d.pods == nil {
		if len(residents) > 0 || err == nil && !d.network.static.AnyRunning() {
			return nil
		}
	} else if err := d.network.kubernetes.CacheErr(); err != nil {
		return err
	} else if len(d.pods.Running()) == 0 || slices.ContainsFunc(residents, func(r podnet.Resident) bool { return r.Unknown == nil }) {
		return nil
	}
	switch {
	case err != nil:
	case len(residents) == 0:
		err = fmt.Errorf("no network namespace is mounted in %s; set --netns-dir", strings.Join(d.cfg.NetnsDirs, " or "))
	default:
		err = errors.New("no record in the CNI cache leads from a running pod to a mounted network namespace; check --cni-cache-dir and --netns-dir")
	}
	return fmt.Errorf("none of the node's running pods can be served: %w", err)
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

// reviewPods checks every network namespace again whenever a namespace, a pod or the policy
// changes. It keeps the listeners for nested containers in step with the policy, and reports the
// pods that are not served.
func (d *Daemon) reviewPods(ctx context.Context) {
	var deadlines map[string]time.Time
	for lastChange := time.Now(); d.decidable.Await(ctx) && ctx.Err() == nil; lifecycle.Debounce(ctx) {
		var nextPod <-chan struct{}
		if d.pods != nil {
			nextPod = d.pods.Next()
		}
		nextNamespace, nextPolicy := d.network.Next(), d.policy.changed.Next()
		residents := d.network.Residents()
		d.network.UpdateNested(residents)
		if d.pods == nil { // under Kubernetes, prefetchForPods has the broker do this
			containers := make([]policy.Caller, len(residents))
			for i, r := range residents {
				containers[i] = r.Caller
			}
			d.broker.KeepDecisions(containers)
		}
		var lacksRecord bool
		deadlines, lacksRecord = d.reportUnserved(residents, deadlines)

		var poll <-chan time.Time
		if lacksRecord {
			poll = time.After(min(max(time.Since(lastChange)/2, minRecordInterval), maxRecordInterval))
		}
		select {
		case <-poll:
			continue
		case <-nextNamespace:
		case <-nextPod:
		case <-nextPolicy:
		case <-ctx.Done():
		}
		lastChange = time.Now()
	}
}

// reportUnserved lists the pods that are not served, and logs the pods that are new in the list.
//
// It takes the deadlines from its last call, and returns the new deadlines. They give the time by
// which each running pod needs a network namespace, by the pod's UID. The time is zero for a pod
// that has its namespace.
func (d *Daemon) reportUnserved(residents []podnet.Resident, before map[string]time.Time) (deadlines map[string]time.Time, lacksRecord bool) {
	var list []report.UnservedPod
	add := func(name string, caller policy.Caller, reason string) {
		unserved := report.UnservedPod{Pod: name, Reason: reason}
		list = append(list, unserved)
		if !slices.Contains(*d.network.unserved.Load(), unserved) {
			d.log.Error("cannot serve a pod", zap.String("pod", name), zap.String("reason", reason), podlog.CausedBy(caller.Identity()))
			d.broker.RaiseUnserved(caller.Identity(), reason)
		}
	}
	deadlines = map[string]time.Time{}
	for _, r := range residents {
		if r.Unknown != nil {
			lacksRecord = true
		} else if r.Caller.Pod != nil {
			deadlines[r.Caller.Pod.UID] = time.Time{}
		}
		if err := r.Namespace.Err(); err != nil {
			add(r.String(), r.Caller, err.Error())
		}
	}
	var running []*policy.Pod
	if d.pods != nil {
		running = d.pods.Running()
	}
	for _, pod := range running {
		if _, hasNamespace := deadlines[pod.UID]; hasNamespace {
			continue
		}
		deadline, known := before[pod.UID]
		switch {
		case !known:
			deadline = time.Now().Add(startingTimeout)
		case deadline.IsZero():
			deadline = time.Now().Add(endingTimeout)
		case time.Now().After(deadline):
			add(pod.Namespace+"/"+pod.Name, policy.Caller{Pod: pod}, noNamespace)
		}
		deadlines[pod.UID], lacksRecord = deadline, true
	}
	slices.SortFunc(list, func(a, b report.UnservedPod) int { return strings.Compare(a.Pod, b.Pod) })
	d.network.unserved.Store(&list)
	return deadlines, lacksRecord
}
