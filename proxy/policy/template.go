package policy

import (
	"errors"
	"fmt"
	"strings"
)

// The variables of a template: an identity's name, or a pattern of mayClaim, that
// is filled in for each pod.
const (
	varNamespace      = "${namespace}"
	varServiceAccount = "${serviceAccount}"
)

func isTemplate(text string) bool { return strings.Contains(text, varNamespace) }

func fill(template, namespace, serviceAccount string) string {
	return strings.ReplaceAll(strings.ReplaceAll(template, varNamespace, namespace), varServiceAccount, serviceAccount)
}

// fillFor leaves the text as it is for a static caller, whose rules have no templates.
func fillFor(template string, pod *Pod) string {
	if pod == nil {
		return template
	}
	return fill(template, pod.Namespace, pod.ServiceAccount)
}

// isSeparator reports a character that no namespace's name has.
func isSeparator(c rune) bool {
	return c != '-' && (c < '0' || c > '9') && (c < 'a' || c > 'z') && (c < 'A' || c > 'Z')
}

// templated lets a value have variables, if no two namespaces can fill it alike.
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
			return "", errors.New(`could be filled alike by two namespaces, such as team and team-b; after ${namespace} put a character that is no letter, digit or "-", such as "."`)
		}
		_, err := normalize(sample)
		return text, err
	}
}

// head is a template up to the end of the word that holds its namespace. Templates
// with the same head are filled alike only by the same namespace.
func templateHead(template string) (before, after string) {
	before, after, _ = strings.Cut(template, varNamespace)
	after, _, _ = cutWord(after)
	return strings.ToLower(before), strings.ToLower(after)
}

// cutWord cuts at the first separator, which is empty at the end of the text.
func cutWord(text string) (word, separator, rest string) {
	i := strings.IndexFunc(text, func(c rune) bool { return isSeparator(c) && c != '$' })
	if i < 0 {
		return text, "", ""
	}
	return text[:i], text[i : i+1], text[i+1:]
}

// shape is a template in lower case, as clouds compare names, with $ for the
// namespace and * for what else a pod author chooses.
func shape(template string) string { return strings.ToLower(fill(template, "$", "*")) }

// shapesOverlap reports whether some name could fit both. It may err towards yes.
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

// collide reports whether different namespaces could fill two templates alike.
func collide(a, b string) bool {
	beforeA, afterA := templateHead(a)
	beforeB, afterB := templateHead(b)
	return (beforeA != beforeB || afterA != afterB) && shapesOverlap(shape(a), shape(b))
}

// namespaceThatFills returns the namespace for which a template reaches a fixed name
// or pattern, if the name spells one out.
func namespaceThatFills(template, fixed string) (string, bool) {
	before, after := templateHead(template)
	rest, starts := strings.CutPrefix(strings.ToLower(fixed), before)
	word, separator, _ := cutWord(rest)
	namespace, ends := strings.CutSuffix(word, after)
	return namespace, starts && ends && separator != "*" && namespaceSyntax.MatchString(namespace) && shapesOverlap(shape(template), shape(fixed))
}
