package daemon

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// policies keeps the last good policy in force.
type policies struct {
	d       *Daemon
	loaded  *lifecycle.Milestone
	changed lifecycle.Broadcast
	reloads *prometheus.CounterVec
	// first waits for start. It is nil for a ConfigMap.
	first *policy.Policy

	mu    sync.Mutex
	state report.PolicyStatus
}

// newPolicies loads a policy file at once, so that a bad one stops the start.
// A ConfigMap is read once the rules are in.
func newPolicies(d *Daemon) (*policies, error) {
	p := &policies{d: d, loaded: lifecycle.NewMilestone(), reloads: promauto.With(d.registry).NewCounterVec(prometheus.CounterOpts{
		Name: "imds_proxy_policy_reloads_total",
		Help: "Changes of the policy after the first load, by result.",
	}, []string{"result"})}
	p.reloads.WithLabelValues("success")
	p.reloads.WithLabelValues("failure")

	switch {
	case d.cfg.PolicyFile != "":
		p.state.Source = d.cfg.PolicyFile
		var err error
		if p.first, err = p.fitting(policy.Load(d.cfg.PolicyFile)); err != nil {
			return nil, err
		}
	case p.fromConfigMap():
		p.state.Source = "configmap " + d.cfg.Kubernetes.PolicyConfigMap.String()
	default:
		p.state.Source, p.first = "none", policy.Empty()
	}
	return p, nil
}

// start puts the first policy in force, once there is a broker.
func (p *policies) start() {
	if p.first != nil {
		p.update(p.first, nil)
		p.first = nil
	}
}

func (p *policies) fromConfigMap() bool {
	return p.d.cfg.Kubernetes != nil && p.d.cfg.Kubernetes.PolicyConfigMap.Name != ""
}

func (p *policies) watch(ctx context.Context) error {
	switch {
	case p.d.cfg.PolicyFile != "":
		return policy.WatchFile(ctx, p.d.cfg.PolicyFile, &p.d.health, func(loaded *policy.Policy, err error) {
			p.update(p.fitting(loaded, err))
		})
	case p.fromConfigMap():
		ref := p.d.cfg.Kubernetes.PolicyConfigMap
		return p.d.pods.client.WatchConfigMap(ctx, ref.Namespace, ref.Name, func(data map[string][]byte, err error) error {
			defer p.d.health.Begin(policy.Reloading)()
			var loaded *policy.Policy
			if err == nil {
				loaded, err = p.fitting(policy.FromConfigMap(ref.String(), data))
			}
			if p.update(loaded, err); err == nil && len(loaded.Broken()) > 0 {
				return loaded.Broken()
			}
			return err
		})
	}
	return nil
}

// fitting also refuses a policy that was written for the other kind of caller.
func (p *policies) fitting(loaded *policy.Policy, err error) (*policy.Policy, error) {
	if err != nil {
		return nil, err
	}
	return loaded, loaded.Fits(p.d.cfg.Kubernetes == nil)
}

func (p *policies) update(loaded *policy.Policy, err error) {
	if p.apply(loaded, err) {
		for _, warning := range loaded.Warnings() {
			p.d.log.Warn("policy warning", zap.String("source", p.status().Source), zap.String("warning", warning))
		}
	}
}

// apply reports whether it put a new policy in force.
func (p *policies) apply(loaded *policy.Policy, err error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	log := p.d.log.With(zap.String("source", p.state.Source))
	if err != nil {
		p.state.Rejected = err.Error()
		p.reloads.WithLabelValues("failure").Inc()
		if p.loaded.Reached() {
			log.Error("policy rejected; the last good one stays in force", zap.Error(err), zap.String("hash", p.state.Hash))
		} else {
			log.Error("policy rejected; pods are refused until there is a valid one", zap.Error(err))
		}
		return false
	}
	broken := loaded.Broken().Error()
	if loaded.Hash() == p.state.Hash && p.state.Rejected == "" && broken == p.state.Broken {
		return false
	}
	p.d.broker.SetPolicy(loaded)
	p.changed.Notify()
	if p.loaded.Reached() {
		p.reloads.WithLabelValues("success").Inc()
	}
	p.state = report.PolicyStatus{Source: p.state.Source, Hash: loaded.Hash(), Rules: loaded.Len(), Loaded: time.Now(), Broken: broken}
	p.loaded.Reach()
	log.Info("policy loaded", zap.String("hash", p.state.Hash), zap.Int("rules", p.state.Rules))
	if broken != "" {
		log.Error("included policy files have faults; the pods that they touch are refused", zap.String("error", broken))
	}
	return true
}

func (p *policies) status() report.PolicyStatus {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state
}
