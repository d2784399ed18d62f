package policy

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// MayClaim has, for each cloud, the patterns of the identities that may be named.
// Nil caps nothing; otherwise a cloud that is left out gets none.
type MayClaim map[string][]string

// IsZero keeps an empty cap, which allows nothing, in the YAML and the JSON.
func (m MayClaim) IsZero() bool { return m == nil }

func (r *fileReader) parseMayClaim(f field) MayClaim {
	if !f.isSet() {
		return nil
	}
	if isNull(f.value) {
		r.add(f.line, "mayClaim is empty; list identities under a cloud's name, or write {} to allow none")
		return MayClaim{}
	}
	lists, patterns := r.fields(f, mayClaimSection), MayClaim{}
	for _, c := range clouds {
		if spec := c.spec(); len(items(lists[spec.name])) > 0 {
			patterns[spec.name] = r.list(lists[spec.name], spec.normalizePattern)
		}
	}
	return patterns
}

// inheritedCaps returns what would have capped the caller, if its rule has no cap and is one
// that any namespace can choose to match. A deny counts only behind a grant: a rule
// without one is how version 1 exempts annotations from it.
func inheritedCaps(own *Rule, later []*Rule, caller Caller) (caps []*Rule) {
	inherits := func(rule *Rule) bool { return rule.MayClaim == nil && !rule.Deny && rule.Match.isOptIn() }
	if !inherits(own) {
		return nil
	}
	for _, rule := range later {
		if rule.Match.firstMismatch(caller) != noMismatch {
			continue
		}
		if rule.MayClaim != nil || rule.Deny && own.grants() {
			caps = append(caps, rule)
		}
		if rule.Include == "" && !inherits(rule) {
			break
		}
	}
	return caps
}

// applyCap refuses the candidate unless the rule's mayClaim allows each of its identities.
func (c *candidate) applyCap(by *Rule, spec *cloudSpec, pod *Pod, env Env) {
	// The cap's refusal comes before that of consent, which alone would not help.
	if by.MayClaim == nil && !by.Deny || c.refusal != nil && c.refusal.Reason != providers.ReasonNoConsent {
		return
	}
	for _, id := range c.identities {
		if refusal := spec.checkCap(by, id.label(), pod, env); refusal != nil {
			c.refusal = refusal
			return
		}
	}
}

func (spec *cloudSpec) checkCap(by *Rule, name string, pod *Pod, env Env) (resolveRefusal *providers.Refusal) {
	if by.Deny {
		return noConsent("the pod asks for %s, but only labels or its service account keep it from %s, which denies it", name, by.title()).
			WithFix("remove the annotation, or ask the policy's owner to give the pod's rule a mayClaim")
	}
	var allowed []string
	for _, pattern := range by.MayClaim[spec.name] {
		whole, refusal := spec.resolve(pattern, pod, env)
		if refusal == nil && Glob(whole, name) {
			return nil
		}
		resolveRefusal, allowed = cmp.Or(resolveRefusal, refusal), append(allowed, quote(fillFor(pattern, pod)))
	}
	refusal := noConsent("the pod asks for %s, but mayClaim of %s allows %s", name, by.title(), spec.describeCap(allowed)).
		WithFix("name an identity that it allows, or ask the policy's owner to add this one")
	refusal.Identity = name
	return cmp.Or(resolveRefusal, refusal)
}

func (spec *cloudSpec) describeCap(patterns []string) string {
	if len(patterns) == 0 {
		return "nothing in " + spec.name
	}
	return "only " + shortList(patterns)
}

// checkWithinCap makes an included rule refuse its pods if it names an identity that
// the include's mayClaim allows to none of them. Each decision applies the cap again,
// with the pod and the base ARN known.
func (r *fileReader) checkWithinCap(rule, include *Rule) {
	for _, c := range clouds {
		spec := c.spec()
		patterns := include.MayClaim[spec.name]
		for _, id := range c.identities(rule) {
			if slices.ContainsFunc(patterns, func(pattern string) bool { return spec.inAnySpelling(pattern, id.label(), rule.Match.couldFit) }) {
				continue
			}
			r.add(rule.line, "rule %q names %s, but mayClaim of its include allows %s, so its pods are refused", rule.Name, quote(id.label()), spec.describeCap(quoteAll(patterns)))
			rule.refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "rule %q names %s, which is outside the mayClaim of its include", rule.Name, quote(id.label())).
				WithFix("name an identity that it allows, or ask the policy's owner to add this one")
			return
		}
	}
}

// couldFit reports whether a name fits a pattern for some pod that matches.
func (m *Match) couldFit(pattern, name string) bool {
	namespaces := m.narrowestNamespaces()
	if len(namespaces) == 0 || len(namespaces) > 64 { // a long list would take too long
		namespaces = []string{"*"}
	}
	return slices.ContainsFunc(namespaces, func(namespace string) bool {
		return globsOverlap(fill(pattern, namespace, "*"), fill(name, namespace, "*"))
	})
}

// warnOfCap looks at an included rule that is neither surely inside its cap nor surely outside.
func (w *reviewer) warnOfCap(rule, include *Rule) {
	for _, c := range clouds {
		patterns := include.MayClaim[c.spec().name]
		for _, id := range c.identities(rule) {
			namespaces := rule.Match.narrowestNamespaces()
			inside := func(namespace string) bool {
				// What is not known stands as a character that fits only itself and *.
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
