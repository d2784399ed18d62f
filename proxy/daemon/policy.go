package daemon

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/types"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// policyLoader keeps the last good policy in force.
type policyLoader struct {
	broker  *broker.Broker
	check   func(*policy.Policy) error
	health  *lifecycle.Monitor
	log     *zap.Logger
	reloads *prometheus.CounterVec
	loaded  *lifecycle.Milestone
	changed lifecycle.Broadcast
	// unreviewed holds the policy in force, until logWarnings takes it.
	unreviewed chan *policy.Policy

	mu      sync.Mutex
	state   report.PolicyStatus
	inForce *policy.Policy
}

func newPolicyLoader(c *core, check func(*policy.Policy) error) *policyLoader {
	reloads := promauto.With(c.registry).NewCounterVec(prometheus.CounterOpts{
		Name: "imds_proxy_policy_reloads_total",
		Help: "Changes of the policy after the first load, by result.",
	}, []string{"result"})
	reloads.WithLabelValues("success")
	reloads.WithLabelValues("failure")
	return &policyLoader{
		broker: c.broker, check: check, health: c.health, log: c.log, reloads: reloads,
		loaded: lifecycle.NewMilestone(), unreviewed: make(chan *policy.Policy, 1), inForce: policy.Empty(),
	}
}

// accept checks the first policy, and notes its source: a file's path, or a word that says where
// the policy came from.
func (l *policyLoader) accept(source string, first *policy.Policy) error {
	l.state.Source = source
	return l.check(first)
}

// watchFile reloads a file until ctx ends. If the path is empty, it only logs the warnings.
func (l *policyLoader) watchFile(ctx context.Context, path string) {
	defer inBackground(l.logWarnings)()
	if path == "" {
		<-ctx.Done()
		return
	}
	policy.WatchFile(ctx, path, l.health, func(loaded *policy.Policy, err error) {
		_ = l.update(loaded, err) // update has logged the error
	})
}

// watchConfigMap loads the policy from a ConfigMap, until ctx ends. The errors that it
// returns to the client become Events on the ConfigMap.
func (l *policyLoader) watchConfigMap(ctx context.Context, client *kube.Client, name types.NamespacedName) {
	defer inBackground(l.logWarnings)()
	client.WatchConfigMap(ctx, name.Namespace, name.Name, func(data map[string][]byte, err error) error {
		defer l.health.Begin(policy.Reloading)()
		var loaded *policy.Policy
		if err == nil {
			loaded, err = policy.FromConfigMap(name.String(), data)
		}
		if err = l.update(loaded, err); err == nil && len(loaded.Broken()) > 0 {
			return loaded.Broken()
		}
		return err
	})
}

// update takes the outcome of a load. It puts a good policy in force, and otherwise
// returns why the policy is rejected.
func (l *policyLoader) update(loaded *policy.Policy, err error) error {
	if err == nil {
		err = l.check(loaded)
	}
	l.apply(loaded, err)
	return err
}

// maxWarningsLogged keeps one file's warnings from rotating other lines out of the log.
const maxWarningsLogged = 20

// logWarnings reviews each new policy, until ctx ends. One file can make that take seconds, so neither
// the start nor a reload waits for it.
func (l *policyLoader) logWarnings(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case loaded := <-l.unreviewed:
			log, counts := l.log.With(zap.String("source", l.status().Source)), map[string]int{}
			for _, warning := range loaded.Warnings() {
				file, _, _ := strings.Cut(warning, ":")
				if counts[file]++; counts[file] <= maxWarningsLogged {
					log.Warn("policy warning", zap.String("warning", warning))
				} else if counts[file] == maxWarningsLogged+1 {
					log.Warn("policy warning", zap.String("warning", file+" has more warnings; imds-proxy check lists them"))
				}
			}
		}
	}
}

// apply records the outcome of a load, and puts a new policy in force.
func (l *policyLoader) apply(loaded *policy.Policy, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	log := l.log.With(zap.String("source", l.state.Source))
	if err != nil {
		l.state.Rejected = err.Error()
		l.reloads.WithLabelValues("failure").Inc()
		if l.loaded.Reached() {
			log.Error("policy rejected; the last good one stays in force", zap.Error(err), zap.String("hash", l.state.Hash))
		} else {
			log.Error("policy rejected; pods are refused until there is a valid one", zap.Error(err))
		}
		return
	}
	broken := loaded.Broken().Error()
	if loaded.Hash() == l.state.Hash && l.state.Rejected == "" && broken == l.state.Broken {
		return
	}
	loaded.Follow(l.inForce)
	l.inForce = loaded
	l.broker.SetPolicy(loaded)
	l.changed.Notify()
	if l.loaded.Reached() {
		l.reloads.WithLabelValues("success").Inc()
	}
	l.state = report.PolicyStatus{Source: l.state.Source, Hash: loaded.Hash(), Rules: loaded.Len(), Loaded: time.Now(), Broken: broken}
	l.loaded.Reach()
	log.Info("policy loaded", zap.String("hash", l.state.Hash), zap.Int("rules", l.state.Rules))
	if broken != "" {
		log.Error("included policy files have faults; the pods that they touch are refused", zap.String("error", broken))
	}
	select {
	case <-l.unreviewed: // that policy is no longer in force
	default:
	}
	l.unreviewed <- loaded
}

func (l *policyLoader) status() report.PolicyStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state
}
