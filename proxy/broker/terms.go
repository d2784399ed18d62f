package broker

import (
	"net/netip"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// Policy is the part of a policy.Policy that decides.
type Policy interface {
	Decide(caller policy.Caller, env policy.Env) policy.Decision
	Explain(caller policy.Caller, env policy.Env) (policy.Decision, []policy.Step)
	RuleOf(caller policy.Caller) (policy.Rule, bool)
}

// Terms is everything but the caller that a decision depends on. It never
// changes once made.
type Terms struct {
	Policy Policy
	// Env is that of the home cloud.
	Env       policy.Env
	Federated []providers.CloudName
}

// Verdict is what one caller may have.
type Verdict struct {
	// Clouds has the home cloud, and then those of Terms.Federated.
	Clouds []*CloudVerdict
	terms  *Terms
}

// CloudVerdict is what one caller may have in one cloud.
type CloudVerdict struct {
	Cloud    providers.CloudName
	Decision policy.Decision
	// Access always names the caller. It grants nothing if Refusal is set.
	Access  providers.Access
	Refusal *providers.Refusal
	// nested is whether containers nested in the caller are served as the caller.
	nested bool
}

// Decide says what a caller may have. It depends on the terms and the caller alone.
func (t *Terms) Decide(caller policy.Caller) *Verdict {
	verdict := &Verdict{terms: t, Clouds: []*CloudVerdict{t.decideIn(t.Env, caller)}}
	for _, name := range t.Federated {
		env := t.Env
		env.Cloud, env.Federated = name, true
		verdict.Clouds = append(verdict.Clouds, t.decideIn(env, caller))
	}
	return verdict
}

func (t *Terms) decideIn(env policy.Env, caller policy.Caller) *CloudVerdict {
	rule, _ := t.Policy.RuleOf(caller)
	v := &CloudVerdict{nested: rule.NestedContainers, Cloud: env.Cloud, Decision: t.Policy.Decide(caller, env)}
	v.Access.Caller = caller.Identity()
	v.Access.Grant, v.Refusal = v.Decision.Access()
	return v
}

// at is the verdict on a pod, for one of its addresses.
func (v *Verdict) at(addr netip.Addr) *Verdict {
	placed := &Verdict{terms: v.terms}
	for _, in := range v.Clouds {
		copied := *in
		copied.Access.Caller.Addr = addr
		placed.Clouds = append(placed.Clouds, &copied)
	}
	return placed
}

// lacksNode reports whether the decision awaits the node's description.
func (v *CloudVerdict) lacksNode() bool {
	refusal := v.Access.Grant.NoIdentity
	return refusal != nil && refusal.Reason == providers.ReasonNotReady
}

// decide remembers verdicts, so that a request's cost does not grow with the rules.
// Pods and terms never change, so the same pointers mean the same inputs.
func (b *Broker) decide(caller policy.Caller) *Verdict {
	terms := b.terms.Load()
	verdict, ok := b.verdicts.Get(caller)
	if ok && verdict.terms == terms {
		return verdict
	}
	if caller.Pod != nil && caller.Addr.IsValid() {
		verdict = b.decide(policy.Caller{Pod: caller.Pod}).at(caller.Addr)
	} else {
		verdict = terms.Decide(caller)
	}
	b.verdicts.Add(caller, verdict)
	return verdict
}

// ServesNested reports whether containers nested in a caller are served as that caller.
func (b *Broker) ServesNested(caller policy.Caller) bool {
	return b.cfg.Ready.Reached() && b.decide(caller).Clouds[home].nested
}

// SetPolicy puts a policy in force, for every request from now on.
func (b *Broker) SetPolicy(p Policy) { b.update(func(terms *Terms) { terms.Policy = p }) }

func (b *Broker) update(change func(*Terms)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	terms := *b.terms.Load()
	change(&terms)
	b.terms.Store(&terms)
	b.prefetch()
}
