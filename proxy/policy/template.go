package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// These are the variables of a template. A template is an identity's name, or a pattern of
// mayClaim, that is filled in for each pod.
const (
	varNamespace      = "${namespace}"
	varServiceAccount = "${serviceAccount}"
)

func isTemplate(text string) bool { return strings.Contains(text, varNamespace) }

func fill(template, namespace, serviceAccount string) string {
	return strings.ReplaceAll(strings.ReplaceAll(template, varNamespace, namespace), varServiceAccount, serviceAccount)
}

// fillFor fills in a template for a pod. It leaves the text as it is for a static caller, whose
// rules have no templates.
func fillFor(template string, pod *Pod) string {
	if pod == nil {
		return template
	}
	return fill(template, pod.Namespace, pod.ServiceAccount)
}

// isSeparator reports whether a character can never be part of a namespace's name.
func isSeparator(c rune) bool {
	return c != '-' && (c < '0' || c > '9') && (c < 'a' || c > 'z') && (c < 'A' || c > 'Z')
}

// templated lets a value have variables, provided that it gives different namespaces
// different names. ${namespace}-${serviceAccount} is refused, because a-b with c and a with
// b-c both give a-b-c.
func templated(normalize normalizer) normalizer {
	return func(text string) (string, error) {
		if !strings.ContainsAny(text, "${}") {
			return normalize(text)
		}
		sample := fill(text, "a", "a")
		if strings.ContainsAny(sample, "${}") {
			return "", fmt.Errorf("has an unknown variable; the variables are %s and %s", varNamespace, varServiceAccount)
		}
		before, after, found := strings.Cut(strings.ReplaceAll(text, varServiceAccount, "*"), varNamespace)
		between, _, open := strings.Cut(strings.ReplaceAll(after, varNamespace, "*"), "*")
		switch {
		case !found || strings.Contains(before, "*"):
			return "", errors.New("needs ${namespace} before any ${serviceAccount} or *, or a pod author could reach another namespace's identity")
		case open && !strings.ContainsFunc(between, isSeparator):
			return "", errors.New(`could give two namespaces the same name, as with team and team-b; after ${namespace} put a character that is no letter, digit or "-", such as "."`)
		}
		_, err := normalize(sample)
		return text, err
	}
}

// maxTemplates bounds the time that it takes to compare every pair of templates.
const maxTemplates = 500

// checkCollisions refuses a template that collides with an earlier template of the same
// file, of the main file or of another included file.
func (r *fileReader) checkCollisions(rules []*Rule, target *cloud) {
	own := templates(rules, target)
	if len(own) == 0 {
		return
	}
	if len(own) > maxTemplates {
		r.add(own[maxTemplates].rule.line, "the file passes the limit of %d different templates", maxTemplates)
		return
	}
	earlier := templates(r.mainRules, target)
	for _, template := range own {
		r.checkCollision(template, earlier)
		earlier = append(earlier, template)
	}
	// Another included file counts only if its cap could allow the same identities. Otherwise
	// it can do no harm, and must not be able to break this file.
	for _, other := range r.mainRules {
		theirs := templates(other.includedRules, target)
		for _, template := range own {
			if len(theirs) > 0 && r.capCouldAllow(other.MayClaim[target.name], template.name) {
				r.checkCollision(template, theirs)
			}
		}
	}
}

func (r *fileReader) checkCollision(template mention, others []mention) {
	if i := slices.IndexFunc(others, func(other mention) bool { return withAnyBase(template.name, other.name, collide) }); i >= 0 {
		r.add(template.rule.line, "%s and %s of %s could give different namespaces the same name; start both with the same text up to the separator after ${namespace}, or with different words",
			quote(template.name), quote(others[i].name), others[i].rule.title())
	}
}

// capCouldAllow reports whether another file's cap could allow an identity that the template gives
// to this file's namespaces. It tests only the cap's patterns that are not templates.
func (r *fileReader) capCouldAllow(patterns []string, template string) bool {
	couldFit := func(pattern, template string) bool {
		return r.include.Match.couldFit(strings.ToLower(pattern), strings.ReplaceAll(shape(template), "$", varNamespace))
	}
	return slices.ContainsFunc(patterns, func(pattern string) bool { return !isTemplate(pattern) && withAnyBase(pattern, template, couldFit) })
}

// mention is an identity, or a pattern of mayClaim, in a rule.
type mention struct {
	name string
	rule *Rule
}

// templates lists the distinct templates of a file.
func templates(rules []*Rule, target *cloud) []mention {
	seen := map[string]bool{}
	return mentionsOf(rules, target, func(name string) bool {
		if !isTemplate(name) || seen[name] {
			return false
		}
		seen[name] = true
		return true
	})
}

// mentionsOf lists the rules' identities and patterns in a cloud for which wanted is true.
func mentionsOf(rules []*Rule, target *cloud, wanted func(string) bool) []mention {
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

// mentions lists a rule's identities in a cloud, and then its patterns.
func (r *Rule) mentions(target *cloud) []string {
	var names []string
	for _, id := range target.identities(r) {
		names = append(names, id.label())
	}
	return append(names, r.MayClaim[target.name]...)
}

// allMentions is mentions for every cloud.
func (r *Rule) allMentions() (names []string) {
	for _, c := range clouds {
		names = append(names, r.mentions(c)...)
	}
	return names
}

// grantsOnlyTemplates reports whether everything that the rule gives has ${namespace} in
// it, so that it does not matter who matches the rule.
func (r *Rule) grantsOnlyTemplates() bool {
	return !r.grantsExtras() && every(r.allMentions(), isTemplate)
}

// collide reports whether two templates could give the same name to different namespaces.
func collide(a, b string) bool {
	beforeA, afterA := templateHead(a)
	beforeB, afterB := templateHead(b)
	return (beforeA != beforeB || afterA != afterB) && shapesOverlap(shape(a), shape(b))
}

// templateHead returns the text before ${namespace}, and the text after it up to the first
// separator. Two templates with the same head give the same name only to the same
// namespace.
func templateHead(template string) (before, after string) {
	before, after, _ = strings.Cut(template, varNamespace)
	after, _, _ = cutWord(after)
	return strings.ToLower(before), strings.ToLower(after)
}

// shape turns a template into a pattern, with $ for the namespace and * for the service
// account. It is in lower case, since clouds ignore the case of names.
func shape(template string) string { return strings.ToLower(fill(template, "$", "*")) }

// shapesOverlap reports whether some name could fit both shapes. It may return true wrongly, but
// never false.
func shapesOverlap(a, b string) bool {
	overlap := func(a, b string) bool {
		return globsOverlap(strings.ReplaceAll(a, "$", "*"), strings.ReplaceAll(b, "$", "*"))
	}
	for {
		wordA, separatorA, restA := cutWord(a)
		wordB, separatorB, restB := cutWord(b)
		switch {
		case separatorA == "*" || separatorB == "*":
			return overlap(a, b)
		case separatorA != separatorB || !overlap(wordA, wordB):
			return false
		case separatorA == "":
			return true
		}
		a, b = restA, restB
	}
}

// cutWord cuts at the first separator, which is empty at the end of the text.
func cutWord(text string) (word, separator, rest string) {
	i := strings.IndexFunc(text, func(c rune) bool { return isSeparator(c) && c != '$' })
	if i < 0 {
		return text, "", ""
	}
	return text[:i], text[i : i+1], text[i+1:]
}
