package migrate

import (
	"fmt"
	"maps"
	"slices"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// DefaultDeny is a namespace in which some pods cannot reach the metadata address only
// because no NetworkPolicy allows it. That says nothing of what was meant, so they get
// no rule, and imds-proxy will serve them.
type DefaultDeny struct {
	Namespace       string   `json:"namespace"`
	NetworkPolicies []string `json:"networkPolicies"`
	// Pods are those that will then get an identity.
	Pods []string `json:"pods"`
}

// A block is pods that a NetworkPolicy keeps from the metadata address.
type block struct {
	by   *egressPolicy
	pods selector
}

// findBlocks sorts the blocked pods by whether a policy names the address. It works on
// selectors, not on today's pods, so that later pods fare as they would have.
func (c *cluster) findBlocks() {
	c.named, c.unnamed = map[string][]block{}, map[string][]block{}
	for _, namespace := range slices.Sorted(maps.Keys(c.egress)) {
		var allowed, excepted []selector
		for _, p := range c.egress[namespace] {
			if p.allows {
				allowed = append(allowed, p.pods)
			} else if p.excepts {
				excepted = append(excepted, p.pods)
			}
		}
		for _, p := range c.egress[namespace] {
			into, others := c.named, allowed
			if !p.excepts {
				into, others = c.unnamed, slices.Concat(allowed, excepted)
			}
			if p.allows {
				continue
			}
			rest, exact := p.pods.without(others)
			for _, pods := range rest {
				into[namespace] = append(into[namespace], block{p, pods})
			}
			if !exact && p.excepts {
				c.note("Too many other policies let some pods of the NetworkPolicy %s/%s reach the metadata address, so its deny rule takes in those pods too. Narrow that rule by hand.", namespace, p.name)
			}
		}
	}
}

// blocker returns a policy that blocks the pod, or nil.
func blocker(blocks map[string][]block, p *pod) *egressPolicy {
	for _, b := range blocks[p.Namespace()] {
		if b.pods.matches(p.Metadata.Labels) {
			return b.by
		}
	}
	return nil
}

// denyRules go before all other rules, and leave out what those already start with.
// Namespaces share a rule, since clusters often put one policy in every namespace.
func (c *cluster) denyRules(others []policy.Rule) (rules []policy.Rule, err error) {
	var leading []policy.Rule
	for _, rule := range others {
		if !rule.Deny {
			break
		}
		leading = append(leading, rule)
	}
	for _, namespace := range slices.Sorted(maps.Keys(c.named)) {
		for _, b := range c.named[namespace] {
			loaded, err := load(policy.Rule{Name: "networkpolicy", Deny: true, Match: policy.Match{Namespaces: []string{namespace}, PodLabels: b.pods.String()}})
			if err != nil {
				return nil, fmt.Errorf("the NetworkPolicy %s/%s makes no valid rule:\n%w", namespace, b.by.name, err)
			}
			rule := loaded.Document().Rules[0] // with its selector in the usual spelling
			rule.Name += "-" + b.by.name
			covers := func(r policy.Rule) bool {
				m := r.Match
				return slices.Contains(m.Namespaces, namespace) && len(m.ServiceAccounts) == 0 && m.NamespaceLabels == "" && (m.PodLabels == "" || m.PodLabels == rule.Match.PodLabels)
			}
			switch i := slices.IndexFunc(rules, func(r policy.Rule) bool { return r.Name == rule.Name && r.Match.PodLabels == rule.Match.PodLabels }); {
			case slices.ContainsFunc(leading, covers) || slices.ContainsFunc(rules, covers):
			case i >= 0:
				rules[i].Match.Namespaces = append(rules[i].Match.Namespaces, namespace)
			default:
				rules = append(rules, rule)
			}
		}
	}
	return rules, nil
}

// denied describes a pod that has an identity on paper, and that a deny rule will refuse.
func denied(p *pod, identity string, by *egressPolicy) Difference {
	return Difference{Pod: p.Name(), Today: identity, After: "no identity", Reasons: []string{fmt.Sprintf(
		"the NetworkPolicy %s keeps it from the metadata address, so a rule denies it. Some network plugins let its requests through today: "+
			"if the pod uses this identity, allow 169.254.169.254/32 for it in a NetworkPolicy, and run migrate again", by.name)}}
}

func (c *cluster) defaultDenies(hasIdentity func(*pod) bool) []DefaultDeny {
	gaining := map[string][]string{}
	for _, p := range c.Pods {
		if !p.Spec.HostNetwork && blocker(c.unnamed, p) != nil && hasIdentity(p) {
			gaining[p.Namespace()] = append(gaining[p.Namespace()], p.Name())
		}
	}
	found := []DefaultDeny{}
	for _, namespace := range slices.Sorted(maps.Keys(c.unnamed)) {
		var names []string
		for _, b := range c.unnamed[namespace] {
			names = append(names, b.by.name)
		}
		found = append(found, DefaultDeny{namespace, slices.Compact(names), append([]string{}, gaining[namespace]...)})
	}
	return found
}
