package policy

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Fits reports, as Problems, the rules that could have no effect with static
// callers, or with Kubernetes callers.
func (p *Policy) Fits(static bool) error {
	r := &fileReader{file: p.file}
	for _, rule := range p.rules {
		switch {
		case !static && len(rule.Match.CIDRs) > 0:
			r.add(rule.line, "rule %q has match.cidrs, which needs --callers static; under Kubernetes match by namespaces", rule.Name)
		case static && rule.Match.needsPod():
			r.add(rule.line, "%s matches namespaces, serviceAccounts or podLabels, which need --callers kubernetes; match static callers by cidrs", rule.title())
		case static && rule.uses(ExchangesToken):
			r.add(rule.line, "rule %q has a via that exchanges a token, which needs a service account and so --callers kubernetes", rule.Name)
		}
	}
	return r.err()
}

// maxComparisons bounds the time of a review, which compares each rule with each
// other. It is enough for several thousand rules with wildcards, and many more without.
const maxComparisons = 50_000_000

// reviewer collects the warnings of all the files of a policy.
type reviewer struct {
	fileReader
	comparisons int
}

// of aims the next warnings at the rule's file.
func (w *reviewer) inFileOf(rule *Rule) *fileReader {
	w.file = rule.file
	return &w.fileReader
}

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
		w.inFileOf(rule).warnOfGrant(rule)
		masks[i] = rule.Match.namespaceMask()
		w.warnOfOrder(rule, rules[:i], masks)
		if rule.Include == "" && !rule.Deny && len(rule.Match.includeNamespaces) == 0 {
			w.warnOfExemption(rule, rules[i+1:])
		}
	}
	w.warnOfReach(p)
	if w.file = p.file; w.comparisons > maxComparisons {
		w.add(1, "the policy is too large to compare each rule with every other, so some warnings may be missing")
	}
	var warnings []string
	for _, problem := range w.problems {
		warnings = append(warnings, problem.String())
	}
	return warnings
}

func isViaNode(via providers.Via) bool { return via == providers.ViaNode }

func (r *fileReader) warnOfGrant(rule *Rule) {
	m := &rule.Match
	if rule.uses(isViaNode) {
		r.add(rule.line, "rule %q has via: node, a wide grant: the node may assume every role, and holds every identity, that its pods use", rule.Name)
	}
	fixed := func(c cloud) bool {
		return !every(c.identities(rule), func(id Identity) bool { return isTemplate(id.Name) })
	}
	if m.needsPod() && m.admitsNamespace("*") && (rule.grantsExtras() || slices.ContainsFunc(clouds, fixed)) {
		r.add(rule.line, "rule %q is a wide grant: every namespace gets it, also those made later; name the namespaces, or put ${namespace} in the role", rule.Name)
	}
	if !namesOverlap(m.Namespaces, m.includeNamespaces) {
		r.add(rule.line, "rule %q never applies: its file is included only for the namespaces %s", rule.Name, shortList(m.includeNamespaces))
	}
	if len(m.CIDRs) > 0 && rule.Fallback {
		r.add(rule.line, "rule %q has fallback, which changes nothing for static callers: they have no annotations", rule.Name)
	}
	var roots []string
	unserved := slices.DeleteFunc(slices.Clone(rule.AllowPaths), func(entry string) bool { return !strings.HasPrefix(entry, "/") })
	for _, c := range clouds {
		c.review(r, rule)
		if spec := c.spec(); spec.pathSyntax != nil {
			roots, unserved = append(roots, spec.pathHint), slices.DeleteFunc(unserved, spec.pathSyntax.MatchString)
		}
	}
	for _, path := range unserved {
		r.add(rule.line, "rule %q allows %s, which no cloud serves; start the path with %s", rule.Name, quote(path), strings.Join(roots, " or "))
	}
}

func (r *fileReader) warnOfCredentialPaths(rule *Rule, part string) {
	for _, path := range rule.AllowPaths {
		if strings.Contains(path, part) {
			r.add(rule.line, "rule %q allows %s, but allowPaths never opens credentials; name an identity under %s", rule.Name, quote(path), strings.Join(cloudNames(), " or "))
		}
	}
}

// warnOfOrder looks for an earlier rule that hides this one, or that takes some of
// its pods and names no identity where this one does.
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

// warnOfExemption looks for a way round a deny or a cap that a rule of the main file opens.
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
