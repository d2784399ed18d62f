package policy

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// maxComparisons bounds the time of a review, which compares each rule with each
// other. It is enough for several thousand rules with wildcards, and many more without.
const maxComparisons = 50_000_000

// reviewer collects the warnings of all the files of a policy.
type reviewer struct {
	problemList
	comparisons int
}

// inFileOf returns the list of warnings, set to name the rule's file.
func (w *reviewer) inFileOf(rule *Rule) *problemList {
	w.file = rule.file
	return &w.problemList
}

// spend counts comparisons against maxComparisons, and reports whether the review may go
// on.
func (w *reviewer) spend(comparisons int) bool {
	w.comparisons += comparisons
	return w.comparisons <= maxComparisons && !w.full()
}

// Warnings lists what is valid but probably not meant, each with file and line.
// With thousands of rules it takes a second or two.
func (p *Policy) Warnings() []string {
	w := &reviewer{}
	rules := slices.Collect(p.everyRule())
	masks := make([]uint64, len(rules))
	var include *Rule
	for i, rule := range rules {
		switch {
		case rule.Include != "":
			include = rule
			w.warnOfInclude(rule, rules[i+1+len(rule.includedRules()):])
		case len(rule.Match.includeNamespaces) > 0:
			w.warnOfCap(rule, include)
		}
		w.warnOfGrant(rule)
		masks[i] = rule.Match.namespaceMask()
		w.warnOfOrder(rule, rules[:i], masks)
		if rule.Include == "" && !rule.Deny && len(rule.Match.includeNamespaces) == 0 {
			w.warnOfExemption(rule, rules[i+1:])
		}
	}
	w.warnOfReach(p)
	w.file = p.file
	if w.comparisons > maxComparisons {
		w.add(1, "the policy is too large to compare each rule with every other, so some warnings may be missing")
	}
	var warnings []string
	for _, problem := range w.problems {
		warnings = append(warnings, problem.String())
	}
	return warnings
}

func isViaNode(via providers.Via) bool { return via == providers.ViaNode }

func (w *reviewer) warnOfGrant(rule *Rule) {
	warnings, m := w.inFileOf(rule), &rule.Match
	if rule.uses(isViaNode) {
		warnings.add(rule.line, "rule %q has via: node, a wide grant: the node may assume every role, and holds every identity, that its pods use", rule.Name)
	}
	fixed := func(c cloud) bool {
		return !every(c.identities(rule), func(id Identity) bool { return isTemplate(id.Name) })
	}
	if m.needsPod() && m.admitsNamespace("*") && (rule.grantsExtras() || slices.ContainsFunc(clouds, fixed)) {
		warnings.add(rule.line, "rule %q is a wide grant: every namespace gets it, also those made later; name the namespaces, or put ${namespace} in the role", rule.Name)
	}
	if !namesOverlap(m.Namespaces, m.includeNamespaces) {
		warnings.add(rule.line, "rule %q never applies: its file is included only for the namespaces %s", rule.Name, shortList(m.includeNamespaces))
	}
	if len(m.CIDRs) > 0 && rule.Fallback {
		warnings.add(rule.line, "rule %q has fallback, which changes nothing for static callers: they have no annotations", rule.Name)
	}
	var roots []string
	unserved := slices.DeleteFunc(slices.Clone(rule.AllowPaths), func(entry string) bool { return !strings.HasPrefix(entry, "/") })
	for _, c := range clouds {
		c.review(warnings, rule)
		if spec := c.spec(); spec.pathSyntax != nil {
			roots, unserved = append(roots, spec.pathHint), slices.DeleteFunc(unserved, spec.pathSyntax.MatchString)
		}
	}
	for _, path := range unserved {
		warnings.add(rule.line, "rule %q allows %s, which no cloud serves; start the path with %s", rule.Name, quote(path), strings.Join(roots, " or "))
	}
}

// warnOfCredentialPaths warns of each entry of allowPaths that contains part, which marks
// a path of credentials.
func warnOfCredentialPaths(warnings *problemList, rule *Rule, part string) {
	for _, path := range rule.AllowPaths {
		if strings.Contains(path, part) {
			warnings.add(rule.line, "rule %q allows %s, but allowPaths never opens credentials; name an identity under %s", rule.Name, quote(path), strings.Join(cloudNames(), " or "))
		}
	}
}

// warnOfOrder looks for an earlier rule that hides this rule, or that takes some of its
// pods and gives them no identity in a cloud where this rule would.
func (w *reviewer) warnOfOrder(rule *Rule, earlier []*Rule, masks []uint64) {
	var shadowing *Rule
	var lostCloud cloud
	named, size := rule.clouds(), rule.Match.size()
	for at, e := range earlier {
		if masks[at]&masks[len(earlier)] == 0 {
			continue
		}
		if !w.spend(size * e.Match.size()) {
			return
		}
		if e.Include != "" || !e.Match.overlaps(&rule.Match) {
			continue
		}
		if e.Match.covers(&rule.Match) {
			w.inFileOf(rule).add(rule.line, "%s never applies: the earlier rule %q (line %d) hides it by matching all of its callers", rule.title(), e.Name, e.line)
			return
		}
		if shadowing == nil && !e.Deny {
			if i := slices.IndexFunc(named, func(c cloud) bool { return len(c.identities(e)) == 0 }); i >= 0 {
				shadowing, lostCloud = e, named[i]
			}
		}
	}
	if shadowing != nil {
		w.inFileOf(shadowing).add(shadowing.line, "rule %q takes pods from the later rule %q (line %d) and names no %s identity, so they lose that rule's; move it below, narrow it, or name the identity in it too",
			shadowing.Name, rule.Name, rule.line, lostCloud.spec().name)
	}
}

func (w *reviewer) warnOfInclude(include *Rule, later []*Rule) {
	for _, name := range cloudNames() {
		if slices.ContainsFunc(include.MayClaim[name], allowsEverything) {
			w.inFileOf(include).add(include.line, "%s may name any identity in %s, other teams' and the node's too; list its own in mayClaim", include.title(), name)
		}
	}
	for _, rule := range later {
		if rule.Deny && len(rule.Match.includeNamespaces) == 0 && w.spend(include.Match.size()*rule.Match.size()) && include.Match.overlaps(&rule.Match) {
			w.inFileOf(include).add(include.line, "%s is above rule %q (line %d), so the file's rules can take pods from that deny; move the deny above the include", include.title(), rule.Name, rule.line)
			return
		}
	}
}

// warnOfExemption looks for a rule of the main file that lets pods escape a deny or a cap.
func (w *reviewer) warnOfExemption(rule *Rule, later []*Rule) {
	r, m := w.inFileOf(rule), &rule.Match
	first := func(wanted func(*Rule) bool) *Rule {
		for _, l := range later {
			if !w.spend(m.size() * l.Match.size()) {
				break
			}
			if wanted(l) {
				return l
			}
		}
		return nil
	}
	switch {
	case rule.MayClaim != nil:
		whole := &Match{Namespaces: m.Namespaces}
		if (m.dependsOnPodAuthor() || m.NamespaceLabels != "") && first(func(l *Rule) bool { return (l.Deny || l.MayClaim != nil) && l.Match.covers(whole) }) == nil && w.spend(0) {
			r.add(rule.line, "a pod that does not match rule %q escapes its mayClaim; follow it with a rule that caps or denies the other pods", rule.Name)
		}
	case !rule.grants() && !rule.NestedContainers && len(later) == 0:
		r.add(rule.line, "rule %q neither grants nor denies and no rule follows it, so it changes nothing", rule.Name)
	case m.isOptIn():
		if !rule.grants() && first(func(l *Rule) bool { return l.Deny }) != nil {
			r.add(rule.line, "any pod author can match rule %q and so escape a later deny; name its namespaces", rule.Name)
		}
	case (m.dependsOnPodAuthor() || m.NamespaceLabels != "") && (rule.Fallback || len(rule.clouds()) == 0):
		if capped := first(func(l *Rule) bool { return l.MayClaim != nil && l.Match.overlaps(m) }); capped != nil {
			r.add(rule.line, "a pod that chooses to match rule %q escapes the mayClaim of %s; give this rule a mayClaim too", rule.Name, capped.title())
		}
	}
}

// warnOfCap warns of an included rule whose identity is inside its cap for only some pods
// or base ARNs.
func (w *reviewer) warnOfCap(rule, include *Rule) {
	for _, c := range clouds {
		patterns := include.MayClaim[c.spec().name]
		for _, id := range c.identities(rule) {
			namespaces := rule.Match.narrowestNamespaces()
			inside := func(namespace string) bool {
				// An unknown part is filled with a control character, which matches only itself and *.
				namespace = strings.ReplaceAll(namespace, "*", "\x00")
				return slices.ContainsFunc(patterns, func(p string) bool { return Glob(fill(p, namespace, "\x01"), fill(id.label(), namespace, "\x01")) })
			}
			if rule.refusal == nil && w.spend(5*len(namespaces)*len(patterns)) && !every(namespaces, inside) {
				w.inFileOf(rule).add(rule.line, "whether mayClaim allows %s of rule %q depends on the pod or on the base ARN, and where it does not, the pod is refused; write the identity as the pattern is written",
					quote(id.label()), rule.Name)
			}
		}
	}
}

// allowsEverything reports whether a pattern is plainly meant to allow every identity.
func allowsEverything(pattern string) bool { return pattern == "*" || pattern == "arn:*" }

// warnOfReach looks for an identity that another rule's template or wildcard opens to more
// namespaces than the identity's own rule is for.
func (w *reviewer) warnOfReach(p *Policy) {
	for _, c := range clouds {
		wide := mentionsOf(p.rules, c, func(name string) bool {
			return isTemplate(name) || strings.Contains(name, "*") && !allowsEverything(name)
		})
		for _, owned := range mentionsOf(slices.Collect(p.everyRule()), c, func(name string) bool { return len(wide) > 0 && !allowsEverything(name) }) {
			for _, by := range wide {
				if !w.spend(20+owned.rule.Match.size()*by.rule.Match.size()) || w.warnOfReachTo(owned, by, c.spec()) {
					break
				}
			}
		}
	}
}

// warnOfReachTo warns if the template or wildcard of by reaches the identity of owned.
func (w *reviewer) warnOfReachTo(owned, by mention, spec *cloudSpec) (warned bool) {
	var namespace string
	fills := func(template, name string) (found bool) {
		namespace, found = namespaceThatFills(template, name)
		return found
	}
	rule := owned.rule
	if isTemplate(by.name) {
		warned = !isTemplate(owned.name) && spec.inAnySpelling(by.name, owned.name, fills) &&
			by.rule.Match.admitsNamespace(namespace) && !rule.Match.admitsNamespace(namespace)
		if warned {
			w.inFileOf(rule).add(rule.line, "%s has %s, which a namespace named %q would reach through %s of %s; rename the identity, or keep that namespace from the template",
				rule.title(), quote(owned.name), namespace, quote(by.name), by.rule.title())
		}
		return warned
	}
	switch {
	case len(rule.Match.includeNamespaces) > 0 && rule.Include == "":
		// The rule is in an included file, and the warning is given for the include's cap.
	case isTemplate(owned.name) && spec.inAnySpelling(owned.name, by.name, fills):
		// The template reaches the pattern, which is warned of above.
	case !isTemplate(owned.name) && len(rule.Match.CIDRs) == 0 && coversNames(rule.Match.narrowestNamespaces(), by.rule.Match.narrowestNamespaces()):
		// The pattern's namespaces may all have the identity anyway.
	case spec.inAnySpelling(by.name, owned.name, func(a, b string) bool { return shapesOverlap(shape(a), shape(b)) }):
		w.inFileOf(rule).add(rule.line, "%s has %s, which %s can reach through %s; narrow that pattern, or rename the identity",
			rule.title(), quote(owned.name), by.rule.title(), quote(by.name))
		return true
	}
	return false
}

// namespaceThatFills returns the namespace for which a template gives a fixed name or
// pattern. For k8s.${namespace}.* and k8s.admin.x, that is admin.
func namespaceThatFills(template, fixed string) (string, bool) {
	before, after := templateHead(template)
	rest, starts := strings.CutPrefix(strings.ToLower(fixed), before)
	word, separator, _ := cutWord(rest)
	namespace, ends := strings.CutSuffix(word, after)
	return namespace, starts && ends && separator != "*" && namespaceSyntax.MatchString(namespace) && shapesOverlap(shape(template), shape(fixed))
}
