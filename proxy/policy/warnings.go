package policy

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// maxComparisons bounds the time of a review, which compares every pair of rules. It is enough for
// several thousand rules with wildcards, and many more without.
const maxComparisons = 50_000_000

// reviewer collects the warnings of all the files of a policy.
type reviewer struct {
	problemList
	comparisons int
}

// warn records a warning that starts with the rule's name.
func (w *reviewer) warn(rule *Rule, format string, args ...any) {
	w.record(rule.file, rule.line, rule.title()+" "+fmt.Sprintf(format, args...))
}

// spend counts comparisons against maxComparisons, and reports whether the review may go
// on.
func (w *reviewer) spend(comparisons int) bool {
	w.comparisons += comparisons
	return w.comparisons <= maxComparisons && !w.full()
}

// Warnings lists the parts of the policy that are valid but probably not meant, each with its file
// and line. With thousands of rules it takes a second or two.
func (p *Policy) Warnings() (warnings []string) {
	w := &reviewer{}
	rules := slices.Collect(p.everyRule())
	masks := make([]uint64, len(rules))
	for i, rule := range rules {
		masks[i] = rule.Match.namespaceMask()
		w.warnOfGrant(rule)
		w.warnOfOrder(rule, rules[:i], masks)
		switch {
		case rule.Include != "":
			w.warnOfInclude(rule, p.rules[slices.Index(p.rules, rule)+1:])
		case rule.includedBy != nil:
			w.warnOfCap(rule)
		case !rule.Deny:
			w.warnOfEscape(rule, rules[i+1:])
		}
	}
	for _, c := range clouds {
		w.warnOfReach(p, c)
	}
	if w.comparisons > maxComparisons {
		w.record(rules[0].file, 1, "the policy is too large to compare each rule with every other, so some warnings may be missing")
	}
	for _, problem := range w.problems {
		warnings = append(warnings, problem.String())
	}
	return warnings
}

// warnOfGrant gives the warnings that depend on no other rule.
func (w *reviewer) warnOfGrant(rule *Rule) {
	m := &rule.Match
	if rule.uses(isViaNode) {
		w.warn(rule, "has via: node, a wide grant: the node may assume every role, and holds every identity, that its pods use")
	}
	hasFixedIdentity := func(c *cloud) bool {
		return !every(c.identities(rule), func(id Identity) bool { return isTemplate(id.Name) })
	}
	if m.needsPod() && m.admitsNamespace("*") && (rule.grantsExtras() || slices.ContainsFunc(clouds, hasFixedIdentity)) {
		w.warn(rule, "is a wide grant: every namespace gets it, also those made later; name the namespaces, or put ${namespace} in the role")
	}
	if !namesOverlap(m.Namespaces, m.includeNamespaces) {
		w.warn(rule, "never applies: its file is included only for the namespaces %s", shortList(m.includeNamespaces))
	}
	if len(m.CIDRs) > 0 && (rule.Fallback || rule.AWS != nil && (rule.AWS.SessionTags || rule.AWS.Session == sessionPerPod)) {
		w.warn(rule, "is for static callers, for which fallback, sessionTags and session: pod change nothing; remove them")
	}
	for _, path := range rule.AllowPaths {
		if credentialPath.MatchString(path) {
			w.warn(rule, "allows %s, but allowPaths never opens credentials; name an identity instead", quote(path))
		} else if strings.HasPrefix(path, "/") && !metadataPath.MatchString(path) {
			w.warn(rule, "allows %s, which no cloud serves; start the path with /latest on AWS, or /metadata on Azure", quote(path))
		}
	}
}

var (
	metadataPath   = regexp.MustCompile(`(?i)^/(latest|1\.0|\d{4}-\d\d-\d\d|metadata)(/|$)`)
	credentialPath = regexp.MustCompile(`/(security|identity)-credentials|/metadata/identity`)
)

// warnOfOrder warns of an earlier rule that hides this rule. It also warns of an earlier rule that
// takes some of this rule's pods, and gives them no identity in a cloud where this rule would. The
// masks are the namespaceMask of each earlier rule, and then of this rule.
func (w *reviewer) warnOfOrder(rule *Rule, earlierRules []*Rule, masks []uint64) {
	var shadowing *Rule
	var lostCloud providers.CloudName
	named, size := rule.Clouds(), rule.Match.size()
	for at, earlier := range earlierRules {
		if masks[at]&masks[len(earlierRules)] == 0 {
			continue
		}
		if !w.spend(size * earlier.Match.size()) {
			return
		}
		if earlier.Include != "" || !earlier.Match.overlaps(&rule.Match) {
			continue
		}
		if earlier.Match.covers(&rule.Match) {
			w.warn(rule, "never applies: the earlier rule %q (line %d) hides it by matching all of its callers", earlier.Name, earlier.line)
			return
		}
		if shadowing == nil && !earlier.Deny {
			if i := slices.IndexFunc(named, func(name providers.CloudName) bool { return len(earlier.Identities(name)) == 0 }); i >= 0 {
				shadowing, lostCloud = earlier, named[i]
			}
		}
	}
	if shadowing != nil {
		w.warn(shadowing, "takes pods from the later rule %q (line %d) and names no %s identity, so they lose that rule's; move it below, narrow it, or name the identity in it too",
			rule.Name, rule.line, lostCloud)
	}
}

func (w *reviewer) warnOfInclude(include *Rule, later []*Rule) {
	if slices.ContainsFunc(include.allMentions(), allowsEverything) {
		w.warn(include, `has "*" in mayClaim, so its file may name other teams' identities and the node's too; list the team's own`)
	}
	denies := slices.DeleteFunc(slices.Clone(later), func(l *Rule) bool { return !l.Deny })
	if deny := w.find(denies, include, func(l *Rule) bool { return l.Match.overlaps(&include.Match) }); deny != nil {
		w.warn(include, "is above rule %q (line %d), so the file's rules can take pods from that deny; move the deny above the include", deny.Name, deny.line)
	}
}

// find returns the first of the rules for which wanted is true, or nil. Each test counts against
// maxComparisons, as a comparison with rule.
func (w *reviewer) find(rules []*Rule, rule *Rule, wanted func(*Rule) bool) *Rule {
	for _, other := range rules {
		if !w.spend(rule.Match.size() * other.Match.size()) {
			break
		}
		if wanted(other) {
			return other
		}
	}
	return nil
}

// warnOfEscape looks for a rule of the main file that lets pods escape a deny or a cap.
func (w *reviewer) warnOfEscape(rule *Rule, later []*Rule) {
	m := &rule.Match
	switch {
	case rule.MayClaim != nil:
		limitsTheRest := func(l *Rule) bool {
			return (l.Deny || l.MayClaim != nil) && l.Match.covers(&Match{Namespaces: m.Namespaces})
		}
		if m.canBeChosen() && w.find(later, rule, limitsTheRest) == nil && w.comparisons <= maxComparisons {
			w.warn(rule, "matches by labels or service accounts, and a pod that changes them escapes its mayClaim; follow it with a rule that caps or denies the other pods")
		}
	case !rule.grants() && !rule.NestedContainers && len(later) == 0:
		w.warn(rule, "neither grants nor denies and no rule follows it, so it changes nothing")
	case m.isOpen():
		if !rule.grants() && w.find(later, rule, func(l *Rule) bool { return l.Deny }) != nil {
			w.warn(rule, "lets any pod author match it and so escape a later deny; name its namespaces")
		}
	}
}

// warnOfCap warns of an included rule whose identity is inside its cap for only some pods
// or base ARNs.
func (w *reviewer) warnOfCap(rule *Rule) {
	for _, c := range clouds {
		patterns, namespaces := rule.includedBy.MayClaim[c.name], rule.Match.narrowestNamespaces()
		for _, id := range c.identities(rule) {
			inside := func(namespace string) bool {
				// An unknown part is filled with a control character, which matches only itself and *.
				namespace = strings.ReplaceAll(namespace, "*", "\x00")
				return slices.ContainsFunc(patterns, func(p string) bool { return Glob(fill(p, namespace, "\x01"), fill(id.label(), namespace, "\x01")) })
			}
			if rule.refusal == nil && w.spend(5*len(namespaces)*len(patterns)) && !every(namespaces, inside) {
				w.warn(rule, "names %s, which its include's mayClaim allows only for some pods or base ARNs; write the identity as the pattern is written", quote(id.label()))
			}
		}
	}
}

// allowsEverything reports whether a pattern is plainly meant to allow every identity.
func allowsEverything(pattern string) bool { return pattern == "*" || pattern == "arn:*" }

// warnOfReach looks for an identity that another rule's template or wildcard opens to more
// namespaces than the identity's own rule is for.
func (w *reviewer) warnOfReach(p *Policy, target *cloud) {
	// The identity of via: direct is always the pod's own service account, so no pattern can take it
	// from another pod.
	isSpecific := func(name string) bool { return !allowsEverything(name) && name != directSubject }
	patterns := mentionsOf(p.rules, target, func(name string) bool {
		return isSpecific(name) && (isTemplate(name) || strings.Contains(name, "*"))
	})
	if len(patterns) == 0 {
		return
	}
	for _, owned := range mentionsOf(slices.Collect(p.everyRule()), target, isSpecific) {
		for _, pattern := range patterns {
			if !w.spend(20 + owned.rule.Match.size()*pattern.rule.Match.size()) {
				return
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
	_, err := normalizeNamespaces(namespace)
	return namespace, starts && ends && separator != "*" && err == nil && shapesOverlap(shape(template), shape(fixed))
}
