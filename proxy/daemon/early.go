package daemon

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const (
	eventEarlyPods = "PodsStartedBeforeRules"
	// nodeCredentialLife is how long the longest-lived of a node's credentials lasts: an Azure token.
	nodeCredentialLife = 24 * time.Hour
)

// earlyPods names the pods that ran while the node had no rules, as after a
// reboot. They may hold the node's credentials.
type earlyPods struct {
	d *Daemon
	// closed is when the rules went in, or zero if an earlier proxy has seen to this.
	closed time.Time
	count  prometheus.Gauge
	// named is set once the log and the count have them.
	named atomic.Bool
}

func newEarlyPods(d *Daemon) *earlyPods {
	return &earlyPods{d: d, count: promauto.With(d.registry).NewGauge(prometheus.GaugeOpts{
		Name: "imds_proxy_pods_started_before_rules",
		Help: "Pods that ran before the node had rules, and may still hold its credentials.",
	})}
}

func (e *earlyPods) run(ctx context.Context) error {
	d := e.d
	if d.fence == nil || !d.serving.Await(ctx) || d.pods != nil && !d.pods.store.Synced.Await(ctx) {
		return nil
	}
	early := map[string]*policy.Pod{}
	if d.pods != nil && time.Since(e.closed) < nodeCredentialLife {
		for _, r := range d.network.Residents() {
			if r.Unknown == nil && r.Since.Before(e.closed) {
				early[r.Caller.Pod.UID] = r.Caller.Pod
			}
		}
	}
	if len(early) > 0 {
		d.log.Warn("pods ran before the node had rules, and may hold its credentials; restart them",
			zap.Strings("pods", podNames(early)), zap.Time("rulesSince", e.closed))
	}
	if err := fence.DeleteClosedAt(); err != nil {
		d.log.Warn("the next proxy may name the same pods", zap.Error(err))
	}
	e.count.Set(float64(len(early)))
	e.named.Store(true)
	ctx, cancel := context.WithDeadline(ctx, e.closed.Add(nodeCredentialLife))
	defer cancel()
	e.follow(ctx, early)
	return nil
}

// follow counts the pods until they are gone or ctx ends. The Event waits until
// kubelet reports one of them, since a sandbox in which nothing runs holds nothing.
func (e *earlyPods) follow(ctx context.Context, early map[string]*policy.Pod) {
	defer e.count.Set(0)
	for raised := false; len(early) > 0 && ctx.Err() == nil; {
		next, reported := e.d.pods.store.Next(), false
		maps.DeleteFunc(early, func(uid string, pod *policy.Pod) bool {
			entry, ok := e.d.pods.store.Find(pod.Namespace, pod.Name, uid)
			reported = reported || entry.Running
			return !ok
		})
		e.count.Set(float64(len(early)))
		if reported && !raised {
			raised = true
			e.d.pods.client.NodeEvent(eventEarlyPods, fmt.Sprintf(
				"%d pods ran before imds-proxy's rules were on the node, and may hold the node's credentials; restart them: %s",
				len(early), strings.Join(podNames(early), ", ")))
		}
		select {
		case <-next:
			lifecycle.Gather(ctx)
		case <-ctx.Done():
		}
	}
}

func podNames(byUID map[string]*policy.Pod) (names []string) {
	for _, pod := range byUID {
		names = append(names, pod.Namespace+"/"+pod.Name)
	}
	slices.Sort(names)
	return names
}
