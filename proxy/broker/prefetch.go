package broker

import (
	"slices"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// prefetchState says whose credentials are prefetched.
type prefetchState struct {
	// declared is set by Retain. It stays false on a node with static callers,
	// whose credentials are fetched on demand.
	declared bool
	callers  []policy.Caller
	// warned holds each caller's decision in the home cloud when its Events were last raised, so that
	// they are raised once for each decision.
	warned map[policy.Caller]*Decision
	// expected lists, for each cloud, the callers that are likely to ask it for credentials.
	expected [][]*providers.Access
}

// Retain declares every caller on the node. Their credentials are prefetched and
// renewed, under whichever policy is in force.
func (b *Broker) Retain(callers []policy.Caller) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.prefetched.declared, b.prefetched.callers = true, callers
	b.prefetch()
	b.KeepDecisions(callers)
}

// prefetch tells the providers whose credentials to keep. b.mu must be held.
func (b *Broker) prefetch() {
	state := &b.prefetched
	anyTried := slices.ContainsFunc(b.clouds, func(c *cloud) bool { return c.tried.Reached() })
	if !state.declared || !anyTried || b.decider.Load().Policy == nil {
		return
	}
	warned := make(map[policy.Caller]*Decision, len(state.callers))
	expected := make([][]*providers.Access, len(b.clouds))
	incomplete := make([]bool, len(b.clouds))
	for _, caller := range state.callers {
		decisions := b.decide(caller)
		if caller.Pod != nil && state.warned[caller] != &decisions[home] {
			b.warnOfIgnoredIdentities(caller.Pod, decisions)
		}
		warned[caller] = &decisions[home]
		intercepted := caller.Pod == nil || !caller.Pod.HostNetwork
		for index := range decisions {
			d := &decisions[index]
			incomplete[index] = incomplete[index] || d.needsNode()
			if intercepted && d.Refusal == nil && !d.HasTokenFile && (index == home || d.Named) {
				expected[index] = append(expected[index], &d.Access)
			}
		}
	}
	state.warned, state.expected = warned, expected
	for index, c := range b.clouds {
		// After a restart, a provider spreads out the fetches of only the first list that it gets. So the
		// list is held back while some of its roles still need the node's account.
		if c.discovered.Reached() || c.tried.Reached() && !incomplete[index] {
			c.Retain(expected[index])
		}
	}
}

// Prefetched reports whether each credential that a pod needs is either cached or permanently
// refused.
func (b *Broker) Prefetched() bool {
	b.mu.Lock()
	expected := b.prefetched.expected
	b.mu.Unlock()
	var count providers.CredentialCount
	for index, callers := range expected {
		b.clouds[index].Count(callers, &count)
	}
	return expected != nil && count.Pending == 0
}
