package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
)

// Match selects callers. Every key that is set must match.
type Match struct {
	Namespaces      []string `json:"namespaces,omitempty" yaml:"namespaces,omitempty,flow"`
	NamespaceLabels string   `json:"namespaceLabels,omitempty" yaml:"namespaceLabels,omitempty"`
	ServiceAccounts []string `json:"serviceAccounts,omitempty" yaml:"serviceAccounts,omitempty,flow"`
	PodLabels       string   `json:"podLabels,omitempty" yaml:"podLabels,omitempty"`
	CIDRs           []string `json:"cidrs,omitempty" yaml:"cidrs,omitempty,flow"`

	// includeNamespaces are the namespaces of an include. They are set on the include itself
	// and on each rule of its file.
	includeNamespaces              []string
	podSelector, namespaceSelector labels.Requirements
	prefixes                       []netip.Prefix
}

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

// dependsOnPodAuthor reports whether the match tests pod labels or service accounts, which
// a pod's author chooses.
func (m *Match) dependsOnPodAuthor() bool {
	return m.PodLabels != "" || len(m.ServiceAccounts) > 0 && !slices.Contains(m.ServiceAccounts, "*")
}

// isOptIn reports whether the users of any namespace can choose to match, by setting
// labels or picking a service account.
func (m *Match) isOptIn() bool {
	return m.admitsNamespace("*") && (m.dependsOnPodAuthor() || m.NamespaceLabels != "")
}

func (m *Match) admitsNamespace(name string) bool {
	return admits(m.includeNamespaces, name) && admits(m.Namespaces, name)
}

// narrowestNamespaces returns the match's own namespaces, or its include's if those are
// narrower. Every namespace that matches fits one of the patterns.
func (m *Match) narrowestNamespaces() []string {
	if coversNames(m.Namespaces, m.includeNamespaces) {
		return m.includeNamespaces
	}
	return m.Namespaces
}

// size estimates how many values the match has, as the cost of comparing it. It is at
// least 1.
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

// describe puts the result of firstMismatch into words.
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

// admits reports whether a name fits one of the patterns. An empty list admits every name.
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

func every[T any](list []T, holds func(T) bool) bool {
	return !slices.ContainsFunc(list, func(item T) bool { return !holds(item) })
}
