package policy

import (
	"errors"
	"fmt"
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

// mention is an identity, or a pattern of mayClaim, in a rule.
type mention struct {
	name string
	rule *Rule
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

// templateHead returns the text before ${namespace}, and the text after it up to the first
// separator.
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
	overlap, _ := compareShapes(a, b)
	return overlap
}

// compareShapes is shapesOverlap, and also says about how many bytes it compared. Bytes that are
// simply the same count for less.
func compareShapes(a, b string) (overlap bool, compared int) {
	fit := func(a, b string) bool {
		compared += 2 + len(a) + len(b)
		return globsOverlap(strings.ReplaceAll(a, "$", "*"), strings.ReplaceAll(b, "$", "*"))
	}
	for {
		same := sameWords(a, b)
		a, b, compared = a[same:], b[same:], compared+same/8
		wordA, separatorA, restA := cutWord(a)
		wordB, separatorB, restB := cutWord(b)
		if separatorA == "*" || separatorB == "*" {
			overlap = fit(a, b)
			return overlap, compared
		}
		if overlap = fit(wordA, wordB) && separatorA == separatorB; !overlap || separatorA == "" {
			return overlap, compared
		}
		a, b = restA, restB
	}
}

// sameWords returns the length of the words and separators, before any *, with which both shapes start.
func sameWords(a, b string) int {
	n := 0
	for n < len(a) && n < len(b) && a[n] == b[n] && a[n] != '*' {
		n++
	}
	return strings.LastIndexFunc(a[:n], endsWord) + 1
}

func endsWord(c rune) bool { return isSeparator(c) && c != '$' }

// cutWord cuts at the first separator, which is empty at the end of the text.
func cutWord(text string) (word, separator, rest string) {
	i := strings.IndexFunc(text, endsWord)
	if i < 0 {
		return text, "", ""
	}
	return text[:i], text[i : i+1], text[i+1:]
}
