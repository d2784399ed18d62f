package broker

import (
	"slices"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// retained is whose credentials are kept at hand. The broker's lock guards it.
type retained struct {
	// declared stays false for static callers, whose credentials are fetched on demand.
	declared bool
	callers  []policy.Caller
	// verdicts are those that the providers were last told of.
	verdicts map[policy.Caller]*Verdict
	// expected lists, for each cloud, the callers that may well ask it for credentials.
	expected [][]*providers.Access
}

// Retain declares every caller. Their credentials are fetched ahead and kept
// fresh, under whichever policy is in force.
func (b *Broker) Retain(callers []policy.Caller) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.retained.declared, b.retained.callers = true, callers
	b.prefetch()
	b.KeepVerdicts(callers)
}

// KeepVerdicts forgets what was decided for callers that are not in the list.
func (b *Broker) KeepVerdicts(callers []policy.Caller) {
	// A pod has a verdict without an address too.
	key := func(caller policy.Caller) policy.Caller {
		if caller.Pod != nil {
			return policy.Caller{Pod: caller.Pod}
		}
		return caller
	}
	present := make(map[policy.Caller]bool, len(callers))
	for _, caller := range callers {
		present[key(caller)] = true
	}
	for _, caller := range b.verdicts.Keys() {
		if !present[key(caller)] {
			b.verdicts.Remove(caller)
		}
	}
}

// prefetch tells the providers whose credentials to keep. The caller holds the lock.
func (b *Broker) prefetch() {
	r := &b.retained
	if !r.declared || b.terms.Load().Policy == nil || !slices.ContainsFunc(b.clouds, func(c *cloud) bool { return c.tried.Reached() }) {
		return
	}
	verdicts, expected := make(map[policy.Caller]*Verdict, len(r.callers)), make([][]*providers.Access, len(b.clouds))
	undecided := make([]bool, len(b.clouds))
	for _, caller := range r.callers {
		verdict := b.decide(caller)
		if caller.Pod != nil && verdict != r.verdicts[caller] {
			b.warnOwners(caller.Pod, verdict)
		}
		verdicts[caller] = verdict
		for index, in := range verdict.Clouds {
			undecided[index] = undecided[index] || in.lacksNode()
			intercepted := caller.Pod == nil || !caller.Pod.HostNetwork
			if intercepted && in.Refusal == nil && !in.Decision.HasTokenFile && (index == home || in.Decision.Named) {
				expected[index] = append(expected[index], &in.Access)
			}
		}
	}
	r.verdicts, r.expected = verdicts, expected
	for index, c := range b.clouds {
		// After a restart only the first list's fetches are spread out, so it must be whole.
		if c.discovered.Reached() || c.tried.Reached() && !undecided[index] {
			c.Retain(expected[index])
		}
	}
}

// Warm reports whether each pod's credentials are at hand, or were refused for good.
func (b *Broker) Warm() bool {
	b.mu.Lock()
	expected := b.retained.expected
	b.mu.Unlock()
	for index, callers := range expected {
		for _, access := range callers {
			if slices.ContainsFunc(b.clouds[index].Credentials(access), isPending) {
				return false
			}
		}
	}
	return expected != nil
}

func isPending(credential providers.CredentialStatus) bool {
	refused := credential.Failure != nil && credential.Failure.Reason != providers.ReasonCredentialUnavailable
	return !credential.Cached && !refused && !credential.OnDemand
}
