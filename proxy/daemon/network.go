package daemon

import (
	"cmp"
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
	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// settleTimeout is how long a pod may lack its network namespace, or a namespace its pod.
	// The API server's report, the mount and the CNI record all appear at different moments.
	settleTimeout = 5 * time.Second
	// settleInterval is how often the CNI record is looked for meanwhile. No event announces it.
	settleInterval = 200 * time.Millisecond
	// endingTimeout is how long a pod that has lost its namespace is taken to be ending. A pod
	// loses its namespace before the API server says that it has ended.
	endingTimeout = time.Minute

	noNamespace = "no CNI record leads from it to a mounted network namespace; recreate the pod or, if others share this fault, check --cni-cache-dir and --netns-dir"
)

// podNetwork is the listeners in pods, and what the daemon has found out about them.
type podNetwork struct {
	*podnet.Network
	log *zap.Logger
	// Exactly one of these says which caller a network namespace belongs to.
	kubernetes *podnet.Kubernetes
	static     *podnet.Static

	kernelWorks *lifecycle.Milestone
	// problem says why the start is held up. It is empty otherwise.
	problem  atomic.Pointer[string]
	unserved atomic.Pointer[[]report.UnservedPod]
}

func (d *Daemon) newPodNetwork() *podNetwork {
	n := &podNetwork{log: d.log, kernelWorks: lifecycle.NewMilestone()}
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

// checkKernel starts before the other checks, since it also loads the kernel modules
// that the first pod needs.
func (n *podNetwork) checkKernel(ctx context.Context) error {
	if n.retry(ctx, podnet.CheckKernel) {
		n.kernelWorks.Reach()
	}
	return nil
}

// checkRunningPods fails if pods are running and this process could serve none of them.
// An old process should then keep them.
func (d *Daemon) checkRunningPods() error {
	n := d.network
	residents, err := n.Survey()
	if n.static != nil {
		if len(residents) > 0 || err == nil && !n.static.AnyRunning() {
			return nil
		}
	} else if err := n.kubernetes.CacheErr(); err != nil {
		return err
	} else if len(d.pods.Running()) == 0 || slices.ContainsFunc(residents, func(r podnet.Resident) bool { return r.Unknown == nil }) {
		return nil
	}
	switch {
	case err != nil:
	case len(residents) == 0:
		err = fmt.Errorf("no network namespace is mounted in %s; set --netns-dir", strings.Join(d.cfg.NetnsDirs, " or "))
	default:
		err = errors.New("no record in the CNI cache leads from one of them to a mounted network namespace; check --cni-cache-dir and --netns-dir")
	}
	return fmt.Errorf("none of the node's running pods can be served: %w", err)
}

// reviewPods looks at every network namespace again whenever a namespace, a pod or the
// policy changes. It keeps the listeners for nested containers in step with the policy,
// and reports the pods that are not served.
func (d *Daemon) reviewPods(ctx context.Context) {
	var last review
	for d.decidable.Await(ctx) && ctx.Err() == nil {
		var nextPod <-chan struct{}
		if d.pods != nil {
			nextPod = d.pods.Next()
		}
		nextNamespace, nextPolicy := d.network.Next(), d.policy.changed.Next()
		residents := d.network.Residents()
		d.network.UpdateNested(residents)
		if d.pods == nil {
			containers := make([]policy.Caller, len(residents))
			for i, r := range residents {
				containers[i] = r.Caller
			}
			d.broker.KeepDecisions(containers)
		}
		last = d.findUnserved(residents, last)

		var again <-chan time.Time
		if last.settling {
			again = time.After(settleInterval)
		} else if d.awaitsRecord(last) {
			again = time.After(settleTimeout)
		}
		select {
		case <-ctx.Done():
		case <-nextNamespace:
		case <-nextPod:
		case <-nextPolicy:
		case <-again:
		}
		lifecycle.Debounce(ctx)
	}
}

// review is what one look at the node's pods and network namespaces found.
type review struct {
	// seen holds the UIDs of the pods that have a namespace, or are running and had one.
	seen map[string]bool
	// unmatched holds the time since when each running pod has lacked a namespace, and each
	// namespace has lacked a pod. The keys are pods' UIDs and namespaces' IDs.
	unmatched map[string]time.Time
	// settling is set if one of those times is more recent than settleTimeout.
	settling bool
	// unserved holds the reason for each pod that is not served, by the pod's name.
	unserved map[string]string
}

// findUnserved lists the pods that are not served, and logs those that the last review did not have.
func (d *Daemon) findUnserved(residents []podnet.Resident, last review) review {
	now := review{seen: map[string]bool{}, unmatched: map[string]time.Time{}, unserved: map[string]string{}}
	unmatchedFor := func(key string) time.Duration {
		now.unmatched[key] = cmp.Or(last.unmatched[key], time.Now())
		waited := time.Since(now.unmatched[key])
		now.settling = now.settling || waited < settleTimeout
		return waited
	}
	var list []report.UnservedPod
	addUnserved := func(name string, caller policy.Caller, reason string) {
		now.unserved[name] = reason
		list = append(list, report.UnservedPod{Pod: name, Reason: reason})
		if last.unserved[name] != reason {
			d.log.Error("cannot serve a pod", zap.String("pod", name), zap.String("reason", reason))
			d.broker.RaiseUnserved(caller.Identity(), reason)
		}
	}
	for _, r := range residents {
		if r.Unknown != nil {
			unmatchedFor(r.Namespace.ID())
		} else if r.Caller.Pod != nil {
			now.seen[r.Caller.Pod.UID] = true
		}
		if err := r.Namespace.Err(); err != nil {
			addUnserved(r.String(), r.Caller, err.Error())
		}
	}
	if d.pods != nil {
		for _, pod := range d.pods.Running() {
			if now.seen[pod.UID] {
				continue
			}
			timeout := settleTimeout
			if last.seen[pod.UID] {
				now.seen[pod.UID], timeout = true, endingTimeout
			}
			if unmatchedFor(pod.UID) >= timeout {
				addUnserved(pod.Namespace+"/"+pod.Name, policy.Caller{Pod: pod}, noNamespace)
			}
		}
	}
	slices.SortFunc(list, func(a, b report.UnservedPod) int { return strings.Compare(a.Pod, b.Pod) })
	d.network.unserved.Store(&list)
	return now
}

// awaitsRecord reports whether a late CNI record could still give a pod its network
// namespace. A namespace that is no pod's, such as a Docker container's, is no reason to poll.
func (d *Daemon) awaitsRecord(r review) bool {
	return d.pods != nil && len(r.unmatched) > 0 && slices.ContainsFunc(d.pods.Pods(), func(pod *policy.Pod) bool {
		return !pod.HostNetwork && (!r.seen[pod.UID] || !r.unmatched[pod.UID].IsZero())
	})
}
