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
	var entries []entry
	for at, pattern := range patterns {
		for _, glob := range spellings(pattern.name, []string{shortName}, cutName) {
			entries = append(entries, entry{glob, at})
		}
	}
	index := newGlobIndex(entries)
	for _, owned := range mentionsOf(rules, target, isSpecific) {
		q := w.quotas[owned.rule.includedBy]
		if !q.spend(0) {
			continue
		}
		for _, at := range index.find(spellings(owned.name, []string{shortName, cutName}, shortName)).positions() {
			pattern := patterns[at]
			names := owned.name + pattern.name
			if !q.spend(20 + len(names)*(1+strings.Count(names, "/"))/8 + comparisonCost(owned.rule, pattern.rule)) {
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

// These tags start the globs of the index. They let an ARN that is cut after its base meet short
// names, and keep it from meeting other cut ARNs.
const (
	shortName = "short "
	cutName   = "cut "
)

// spellings returns the globs by which a name is indexed or looked up. A short name gets each of
// shortTags. An ARN stays whole, and is also cut after each base ARN, with cutTag.
func spellings(name string, shortTags []string, cutTag string) (globs []string) {
	const mostCuts = 8
	glob := strings.ToLower(fill(name, "*", "*"))
	if len(baseARNs(name)) == 0 {
		for _, tag := range shortTags {
			globs = append(globs, tag+glob)
		}
		return globs
	}
	globs = []string{glob}
	for i, base := range baseARNs(glob) {
		if i == mostCuts || strings.Contains(base, "*") {
			// The end of the name is the same for all the cuts that remain.
			return append(globs, cutTag+"*"+glob[strings.LastIndexAny(glob, "*/")+1:])
		}
		globs = append(globs, cutTag+glob[len(base):])
	}
	return globs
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
	_, err := normalizeNamespaces(namespace)
	return namespace, starts && ends && separator != "*" && err == nil && shapesOverlap(shape(template), shape(fixed))
}
