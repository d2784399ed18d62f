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
	"github.com/imds-proxy/imds-proxy/proxy/doctor"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// fenceInterval is how often a process that is otherwise ready looks for a missing fence.
	fenceInterval = 500 * time.Millisecond

	// Doctor's checks read every rule on the node, so they soon slow down. The first ones
	// come quickly, since a booting node starts its network plugin at about that time.
	firstCheckInterval = 5 * time.Second
	maxCheckInterval   = 5 * time.Minute

	// nodeCredentialLife is the lifetime of an Azure token, the longest of any node's credentials.
	nodeCredentialLife = 24 * time.Hour
	eventEarlyPods     = "PodsStartedBeforeRules"
)

// nodeFence is the fence, and what the daemon has found out about it.
type nodeFence struct {
	*fence.Fence
	// closedAt is when the fence went in. It is zero if an earlier process has already
	// reported the pods that ran before then.
	closedAt time.Time
	// earlyPods counts those pods, once earlyPodsKnown is set.
	earlyPods      atomic.Int64
	earlyPodsKnown atomic.Bool
	// findings are the latest results of doctor's checks.
	findings atomic.Pointer[[]report.Finding]
}

// newFence returns nil if neither the table nor the guard is wanted.
func (d *Daemon) newFence() *nodeFence {
	repairs := promauto.With(d.registry).NewCounter(prometheus.CounterOpts{
		Name: "imds_proxy_intercept_repairs_total",
		Help: "Times that the proxy undid another program's change to the fence.",
	})
	if !d.cfg.Intercept && !d.cfg.UplinkGuard {
		return nil
	}
	f := &nodeFence{Fence: fence.New(fence.Config{
		Table: d.cfg.Intercept, UplinkGuard: d.cfg.UplinkGuard, Logger: d.log, OnRepair: repairs.Inc, Health: d.health,
	})}
	f.findings.Store(new([]report.Finding))
	return f
}

// closeNode installs the fence on a node that has neither a fence nor a running proxy.
// It ignores errors, because writeRules meets them again and reports them.
func (d *Daemon) closeNode(ctx context.Context) {
	found, err := fence.Inspect()
	if err != nil {
		return
	}
	d.fence.closedAt = found.ClosedAt
	if !found.Closes() && !d.cfg.StateDir.InUse(ctx) && d.fence.Install() == nil {
		d.fence.closedAt = time.Now()
		d.log.Info("closed the node, which had no rules: pods no longer reach the real metadata service")
	}
}

// describeNodeWithoutProxy says what happens to pods' requests after the proxy has given up.
func describeNodeWithoutProxy() string {
	if found, err := fence.Inspect(); err != nil || !found.Closes() {
		return "the node is open: no rules are installed, so pods reach the real metadata service"
	}
	return "the node is closed: the rules are installed, so pods get no answer at the metadata address until a proxy runs; " +
		"'imds-proxy intercept remove' opens it"
}

func (d *Daemon) fenceStatus() report.InterceptStatus {
	switch {
	case d.fence == nil:
		return report.InterceptStatus{}
	case d.retired.Err() != nil:
		return report.InterceptStatus{Fault: "the rules were removed on request; restart the proxy to put them back"}
	}
	return d.fence.Status()
}

// lacksFence reports whether the node should be closed, and is not.
func (d *Daemon) lacksFence() bool { return d.fence != nil && !d.fenceStatus().Intact }

// repeatChecks repeats doctor's checks of the fence. Software that is installed after the
// proxy can get round the fence, as eBPF routing does, and no event announces that.
func (d *Daemon) repeatChecks(ctx context.Context) error {
	for interval := firstCheckInterval; d.serving.Await(ctx) && ctx.Err() == nil; interval = min(4*interval, maxCheckInterval) {
		if d.active.Load() {
			d.checkFence(ctx)
		}
		lifecycle.Sleep(ctx, interval)
	}
	return nil
}

func (d *Daemon) checkFence(ctx context.Context) {
	findings := doctor.Interception(ctx, doctor.Config{Intercept: true, Proxy: &report.Status{Intercept: d.fenceStatus()}})
	before := *d.fence.findings.Swap(&findings)
	for _, finding := range findings {
		known := slices.ContainsFunc(before, func(f report.Finding) bool { return f.Check == finding.Check && f.Result == finding.Result })
		if finding.Result == report.Failure && !known && ctx.Err() == nil {
			d.log.Error("a check of the interception fails; 'imds-proxy doctor' gives the fix",
				zap.String("check", finding.Check), zap.String("finding", finding.Summary))
		}
	}
}

// reportEarlyPods names the pods that ran while the node had no fence, as after a reboot.
// They may hold the node's credentials.
func (d *Daemon) reportEarlyPods(ctx context.Context) error {
	if !d.serving.Await(ctx) || (d.pods != nil && !d.pods.Synced.Await(ctx)) {
		return nil
	}
	closedAt, early := d.fence.closedAt, map[string]*policy.Pod{}
	if d.pods != nil && time.Since(closedAt) < nodeCredentialLife {
		for _, r := range d.network.Residents() {
			if r.Unknown == nil && r.Since.Before(closedAt) {
				early[r.Caller.Pod.UID] = r.Caller.Pod
			}
		}
	}
	if len(early) > 0 {
		d.log.Warn("pods ran before the node had rules, and may hold its credentials; restart them",
			zap.Strings("pods", podNames(early)), zap.Time("rulesSince", closedAt))
	}
	if err := fence.DeleteClosedAt(); err != nil {
		d.log.Warn("the next proxy may name the same pods", zap.Error(err))
	}
	d.fence.earlyPods.Store(int64(len(early)))
	d.fence.earlyPodsKnown.Store(true)
	ctx, cancel := context.WithDeadline(ctx, closedAt.Add(nodeCredentialLife))
	defer cancel()
	d.countEarlyPods(ctx, early)
	return nil
}

// countEarlyPods counts the pods until they are gone or ctx ends. Its Event waits until kubelet
// reports one of them running, since a sandbox in which nothing runs holds no credentials.
func (d *Daemon) countEarlyPods(ctx context.Context, early map[string]*policy.Pod) {
	defer d.fence.earlyPods.Store(0)
	for raised := false; len(early) > 0 && ctx.Err() == nil; {
		next, running := d.pods.Next(), false
		maps.DeleteFunc(early, func(uid string, pod *policy.Pod) bool {
			entry, ok := d.pods.Find(pod.Namespace, pod.Name, uid)
			running = running || entry.Running
			return !ok
		})
		d.fence.earlyPods.Store(int64(len(early)))
		if running && !raised {
			raised = true
			d.kube.NodeEvent(eventEarlyPods, fmt.Sprintf(
				"%d pods ran before imds-proxy's rules were on the node, and may hold the node's credentials; restart them: %s",
				len(early), strings.Join(podNames(early), ", ")))
		}
		select {
		case <-next:
			lifecycle.Debounce(ctx)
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
