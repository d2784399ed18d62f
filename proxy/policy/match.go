package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
)

// miss is the first key of a match that a caller fails.
type mismatch int

const (
	noMismatch mismatch = iota
	mismatchNotAPod
	mismatchNotStatic
	mismatchAddress
	mismatchNamespace
	mismatchNamespaceLabels
	mismatchServiceAccount
	mismatchPodLabels
)

func (m *Match) needsPod() bool {
	return len(m.Namespaces)+len(m.includeNamespaces)+len(m.ServiceAccounts) > 0 || m.PodLabels != "" || m.NamespaceLabels != ""
}

// dependsOnPodAuthor reports whether the match depends on what pod authors choose.
func (m *Match) dependsOnPodAuthor() bool {
	return m.PodLabels != "" || len(m.ServiceAccounts) > 0 && !slices.Contains(m.ServiceAccounts, "*")
}

// isOptIn reports whether any namespace can match, or not, by what its users choose.
func (m *Match) isOptIn() bool {
	return m.admitsNamespace("*") && (m.dependsOnPodAuthor() || m.NamespaceLabels != "")
}

func (m *Match) admitsNamespace(name string) bool {
	return admits(m.includeNamespaces, name) && admits(m.Namespaces, name)
}

// narrowestNamespaces returns patterns that every namespace that matches fits.
func (m *Match) narrowestNamespaces() []string {
	if coversNames(m.Namespaces, m.includeNamespaces) {
		return m.includeNamespaces
	}
	return m.Namespaces
}

// size is about how many values the match has, and at least 1.
func (m *Match) size() int {
	return max(len(m.Namespaces)+len(m.includeNamespaces)+len(m.ServiceAccounts)+len(m.CIDRs)+(len(m.PodLabels)+len(m.NamespaceLabels))/8, 1)
}

func satisfies(set labels.Set, selector labels.Requirements) bool {
	return every(selector, func(term labels.Requirement) bool { return term.Matches(set) })
}

func (m *Match) firstMismatch(caller Caller) mismatch {
	pod := caller.Pod
	if pod == nil {
		addr := caller.Addr.Unmap().WithZone("")
		switch {
		case m.needsPod():
			return mismatchNotAPod
		case len(m.prefixes) > 0 && !slices.ContainsFunc(m.prefixes, func(p netip.Prefix) bool { return p.Contains(addr) }):
			return mismatchAddress
		}
		return noMismatch
	}
	switch {
	case len(m.prefixes) > 0:
		return mismatchNotStatic
	case !m.admitsNamespace(pod.Namespace):
		return mismatchNamespace
	case !satisfies(pod.NamespaceLabels, m.namespaceSelector):
		return mismatchNamespaceLabels
	case !admits(m.ServiceAccounts, pod.ServiceAccount):
		return mismatchServiceAccount
	case !satisfies(pod.Labels, m.podSelector):
		return mismatchPodLabels
	}
	return noMismatch
}

// describe words the result of test.
func (m *Match) describe(result mismatch, caller Caller) string {
	switch result {
	case mismatchNotAPod:
		return "it is for pods, and the caller is an address"
	case mismatchNotStatic:
		return "it is for static callers, and the caller is a pod"
	case mismatchAddress:
		return fmt.Sprintf("address %s is not in %s", caller.Addr, shortList(m.CIDRs))
	case mismatchNamespace:
		list := m.Namespaces
		if !admits(m.includeNamespaces, caller.Pod.Namespace) {
			list = m.includeNamespaces
		}
		return fmt.Sprintf("namespace %s is not in %s", quote(caller.Pod.Namespace), shortList(list))
	case mismatchNamespaceLabels:
		return "the namespace's labels do not satisfy " + quote(m.NamespaceLabels)
	case mismatchServiceAccount:
		return fmt.Sprintf("service account %s is not in %s", quote(caller.Pod.ServiceAccount), shortList(m.ServiceAccounts))
	case mismatchPodLabels:
		return "the pod's labels do not satisfy " + quote(m.PodLabels)
	}
	return "matches"
}

// brief lists the first few values.
func shortList(values []string) string {
	const shown = 8
	if len(values) > shown {
		return fmt.Sprintf("[%s and %d more]", strings.Join(values[:shown], ", "), len(values)-shown)
	}
	return "[" + strings.Join(values, ", ") + "]"
}

// admits reports whether a name fits one of the patterns, if there are any.
func admits(patterns []string, name string) bool {
	return len(patterns) == 0 || slices.ContainsFunc(patterns, func(p string) bool { return Glob(p, name) })
}

// Glob reports whether the whole text fits a pattern in which * stands for any
// run of characters, slashes included. It never backtracks.
func Glob(pattern, text string) bool {
	literal, pattern, wild := strings.Cut(pattern, "*")
	if !wild {
		return literal == text
	}
	text, ok := strings.CutPrefix(text, literal)
	for ok {
		if literal, pattern, wild = strings.Cut(pattern, "*"); !wild {
			return strings.HasSuffix(text, literal)
		}
		_, text, ok = strings.Cut(text, literal)
	}
	return false
}
