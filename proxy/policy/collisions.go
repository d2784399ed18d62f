package policy

import (
	"slices"
	"strings"
)

// maxTemplates bounds the time that comparing each template with each other takes.
const maxTemplates = 500

// mention is an identity, or a pattern of mayClaim, in a rule.
type mention struct {
	name string
	rule *Rule
}

// mentions lists a rule's identities in a cloud, and then its patterns.
func (r *Rule) mentions(target cloud) []string {
	var names []string
	for _, id := range target.identities(r) {
		names = append(names, id.label())
	}
	return append(names, r.MayClaim[target.spec().name]...)
}

// grantsOnlyTemplates reports whether all that the rule gives has ${namespace} in it,
// so that it does not matter who gets to match the rule.
func (r *Rule) grantsOnlyTemplates() bool {
	return !r.grantsExtras() && every(clouds, func(c cloud) bool { return every(r.mentions(c), isTemplate) })
}

func (r *Rule) hasTemplate() bool {
	return slices.ContainsFunc(clouds, func(c cloud) bool { return slices.ContainsFunc(r.mentions(c), isTemplate) })
}

// mentionsOf lists what the rules mention in a cloud, of one kind.
func mentionsOf(rules []*Rule, target cloud, wanted func(string) bool) []mention {
	var list []mention
	for _, rule := range rules {
		for _, name := range rule.mentions(target) {
			if wanted(name) {
				list = append(list, mention{name, rule})
			}
		}
	}
	return list
}

// templates lists the different templates of a file.
func templates(rules []*Rule, target cloud) []mention {
	seen := map[string]bool{}
	return mentionsOf(rules, target, func(name string) bool {
		if !isTemplate(name) || seen[name] {
			return false
		}
		seen[name] = true
		return true
	})
}

// checkCollisions refuses a template that one namespace could fill as another fills an
// earlier one: of the same file, of the main file, or of another included file.
func (r *fileReader) checkCollisions(rules []*Rule) {
	for _, c := range clouds {
		own := templates(rules, c)
		if len(own) > maxTemplates {
			r.add(own[maxTemplates].rule.line, "the file passes the limit of %d different templates", maxTemplates)
			return
		}
		if len(own) == 0 {
			continue
		}
		earlier, others := templates(r.mainRules, c), r.otherFiles(c)
		for _, t := range own {
			rivals := slices.Concat(earlier, others(t.name))
			if i := slices.IndexFunc(rivals, func(e mention) bool { return c.spec().inAnySpelling(t.name, e.name, collide) }); i >= 0 {
				r.add(t.rule.line, "different namespaces could fill %s and %s of %s alike; start both with the same text up to the separator after ${namespace}, or with different words",
					quote(t.name), quote(rivals[i].name), rivals[i].rule.title())
			}
			earlier = append(earlier, t)
		}
	}
}

// otherFiles gives, for a template, those of the files loaded so far whose caps let them
// name the same identities. Any other file's can do no harm, and must not break this one.
func (r *fileReader) otherFiles(target cloud) func(template string) []mention {
	spec := target.spec()
	var includes []*Rule
	var theirs [][]mention
	for _, include := range r.mainRules {
		if list := templates(include.includedRules(), target); len(list) > 0 {
			includes, theirs = append(includes, include), append(theirs, list)
		}
	}
	couldFit := func(pattern, template string) bool {
		return r.include.Match.couldFit(strings.ToLower(pattern), strings.ReplaceAll(shape(template), "$", varNamespace))
	}
	return func(template string) (rivals []mention) {
		for i, include := range includes {
			if slices.ContainsFunc(include.MayClaim[spec.name], func(pattern string) bool {
				return !isTemplate(pattern) && spec.inAnySpelling(pattern, template, couldFit)
			}) {
				rivals = append(rivals, theirs[i]...)
			}
		}
		return rivals
	}
}

// allowsEverything reports a pattern whose plain purpose is to allow everything.
func allowsEverything(pattern string) bool { return pattern == "*" || pattern == "arn:*" }

// warnOfReach looks for identities that a template or a wildcard opens to namespaces
// that their own rule is not for. That may be meant.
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

func (w *reviewer) warnOfReachTo(owned, by mention, spec *cloudSpec) (warned bool) {
	var namespace string
	fills := func(template, name string) (found bool) {
		namespace, found = namespaceThatFills(template, name)
		return found
	}
	rule := owned.rule
	if isTemplate(by.name) {
		if warned = !isTemplate(owned.name) && spec.inAnySpelling(by.name, owned.name, fills) && by.rule.Match.admitsNamespace(namespace) && !rule.Match.admitsNamespace(namespace); warned {
			w.inFileOf(rule).add(rule.line, "%s has %s, which a namespace named %q would reach through %s of %s; rename the identity, or keep that namespace from the template",
				rule.title(), quote(owned.name), namespace, quote(by.name), by.rule.title())
		}
		return warned
	}
	switch {
	case len(rule.Match.includeNamespaces) > 0 && rule.Include == "": // its include's cap stands for it
	case isTemplate(owned.name) && spec.inAnySpelling(owned.name, by.name, fills): // the case above, the other way round
	case !isTemplate(owned.name) && len(rule.Match.CIDRs) == 0 && coversNames(rule.Match.narrowestNamespaces(), by.rule.Match.narrowestNamespaces()):
	case spec.inAnySpelling(by.name, owned.name, func(a, b string) bool { return shapesOverlap(shape(a), shape(b)) }):
		w.inFileOf(rule).add(rule.line, "%s has %s, which %s can reach through %s; narrow that pattern, or rename the identity",
			rule.title(), quote(owned.name), by.rule.title(), quote(by.name))
		return true
	}
	return false
}
