package policy

import (
	"fmt"
	"strings"
)

// warnOfReach looks for an identity that another rule's template or wildcard opens to more
// namespaces than the identity's own rule is for.
func (w *reviewer) warnOfReach(rules []*Rule, target *cloud) {
	// The identity of via: direct is always the pod's own service account, so no pattern can take it
	// from another pod.
	isSpecific := func(name string) bool { return !allowsEverything(name) && name != directSubject }
	patterns := mentionsOf(w.rules, target, func(name string) bool {
		return isSpecific(name) && (isTemplate(name) || strings.Contains(name, "*"))
	})
	if len(patterns) == 0 {
		return
	}
	names := make([]string, len(patterns))
	for i, pattern := range patterns {
		names[i] = pattern.name
	}
	index := newNameIndex(names)
	for _, owned := range mentionsOf(rules, target, isSpecific) {
		q := w.quotas[owned.rule.includedBy]
		if !q.spend(0) {
			continue
		}
		for _, at := range index.find(owned.name) {
			pattern := patterns[at]
			both := owned.name + pattern.name
			if !q.spend(20 + len(both)*(1+strings.Count(both, "/"))/8 + comparisonCost(owned.rule, pattern.rule)) {
				break
			}
			if who := whoReaches(owned, pattern); who != "" {
				w.warn(owned.rule, "has %s, which %s can reach through %s of %s; narrow that pattern, or rename the identity",
					quote(owned.name), who, quote(pattern.name), pattern.rule.title())
				break
			}
		}
	}
}

// whoReaches says who could get the owned identity through a template or a wildcard, but is
// not meant to have it. It returns "" if nobody could.
func whoReaches(owned, pattern mention) string {
	var namespace string
	fills := func(template, name string) (found bool) {
		namespace, found = namespaceThatFills(template, name)
		return found
	}
	owner, other := &owned.rule.Match, &pattern.rule.Match
	switch {
	case isTemplate(pattern.name):
		if !isTemplate(owned.name) && withAnyBase(pattern.name, owned.name, fills) && other.admitsNamespace(namespace) && !owner.admitsNamespace(namespace) {
			return fmt.Sprintf("a namespace named %q", namespace)
		}
	case owned.rule.includedBy != nil:
		// The include's cap gets the warning instead of the included rule.
	case isTemplate(owned.name) && withAnyBase(owned.name, pattern.name, fills):
		// The template reaches the wildcard. The first case reports that, when the two mentions are
		// swapped.
	case !isTemplate(owned.name) && len(owner.CIDRs) == 0 && coversNames(owner.narrowestNamespaces(), other.narrowestNamespaces()):
		// The wildcard's namespaces may all have the identity anyway.
	case withAnyBase(pattern.name, owned.name, func(a, b string) bool { return shapesOverlap(shape(a), shape(b)) }):
		return "other pods"
	}
	return ""
}

// namespaceThatFills returns the namespace for which a template gives a fixed name or
// pattern. For k8s.${namespace}.* and k8s.admin.x, that is admin.
func namespaceThatFills(template, fixed string) (string, bool) {
	before, after := templateHead(template)
	rest, starts := strings.CutPrefix(strings.ToLower(fixed), before)
	word, separator, _ := cutWord(rest)
	namespace, ends := strings.CutSuffix(word, after)
	if !starts || !ends || separator == "*" || !shapesOverlap(shape(template), shape(fixed)) {
		return "", false
	}
	_, err := normalizeNamespaces(namespace)
	return namespace, err == nil
}
