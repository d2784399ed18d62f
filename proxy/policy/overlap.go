package policy

import (
	"cmp"
	"hash/crc32"
	"math"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
)

// covers reports whether m matches every caller that other does. It may miss a
// case, but is never wrong when it says so.
func (m *Match) covers(other *Match) bool {
	if len(m.prefixes) > 0 {
		return len(other.prefixes) > 0 && every(other.prefixes, func(inner netip.Prefix) bool {
			return slices.ContainsFunc(m.prefixes, func(outer netip.Prefix) bool {
				return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
			})
		})
	}
	if m.needsPod() && !other.needsPod() {
		return false
	}
	coversNamespaces := func(outer []string) bool {
		return coversNames(outer, other.Namespaces) || coversNames(outer, other.includeNamespaces)
	}
	return coversNamespaces(m.Namespaces) && coversNamespaces(m.includeNamespaces) && coversNames(m.ServiceAccounts, other.ServiceAccounts) &&
		coversLabels(m.podSelector, other.podSelector) && coversLabels(m.namespaceSelector, other.namespaceSelector)
}

// coversNames reports whether every name that fits an inner pattern fits an outer pattern.
// It matches the inner patterns as text, in which only a * covers a *.
func coversNames(outer, inner []string) bool {
	if len(inner) == 0 {
		return admits(outer, "*")
	}
	return every(inner, func(pattern string) bool { return admits(outer, pattern) })
}

func coversLabels(outer, inner labels.Requirements) bool {
	return every(outer, func(term labels.Requirement) bool { return slices.ContainsFunc(inner, term.Equal) })
}

// overlaps reports whether some caller could match both. It may err towards yes.
func (m *Match) overlaps(other *Match) bool {
	if len(m.prefixes) > 0 && len(other.prefixes) > 0 {
		return slices.ContainsFunc(m.prefixes, func(p netip.Prefix) bool { return slices.ContainsFunc(other.prefixes, p.Overlaps) })
	}
	if len(m.prefixes) > 0 && other.needsPod() || m.needsPod() && len(other.prefixes) > 0 {
		return false
	}
	return namesOverlap(m.Namespaces, other.Namespaces) && namesOverlap(m.includeNamespaces, other.includeNamespaces) &&
		namesOverlap(m.Namespaces, other.includeNamespaces) && namesOverlap(m.includeNamespaces, other.Namespaces) &&
		namesOverlap(m.ServiceAccounts, other.ServiceAccounts) &&
		labelsOverlap(m.podSelector, other.podSelector) && labelsOverlap(m.namespaceSelector, other.namespaceSelector)
}

// namespaceMask hashes the match's namespaces into bits. Two matches with no bit in common
// cannot overlap, which saves most calls of overlaps.
func (m *Match) namespaceMask() (mask uint64) {
	for _, name := range m.narrowestNamespaces() {
		if strings.Contains(name, "*") {
			return math.MaxUint64
		}
		mask |= 1 << (crc32.ChecksumIEEE([]byte(name)) % 64)
	}
	return cmp.Or(mask, math.MaxUint64)
}

func namesOverlap(a, b []string) bool {
	return len(a) == 0 || len(b) == 0 || slices.ContainsFunc(a, func(one string) bool {
		return slices.ContainsFunc(b, func(another string) bool { return globsOverlap(one, another) })
	})
}

// globsOverlap reports whether some text fits both patterns.
func globsOverlap(a, b string) bool {
	startA, _, wildA := strings.Cut(a, "*")
	startB, _, wildB := strings.Cut(b, "*")
	switch {
	case !wildA:
		return Glob(b, a)
	case !wildB:
		return Glob(a, b)
	}
	// Only the text before the first * and after the last * can conflict. Each pattern's
	// middle fits into the other's *.
	endA, endB := a[strings.LastIndex(a, "*")+1:], b[strings.LastIndex(b, "*")+1:]
	return (strings.HasPrefix(startA, startB) || strings.HasPrefix(startB, startA)) && (strings.HasSuffix(endA, endB) || strings.HasSuffix(endB, endA))
}

// labelsOverlap reports false if two terms contradict each other.
func labelsOverlap(a, b labels.Requirements) bool {
	return every(a, func(one labels.Requirement) bool {
		return every(b, func(another labels.Requirement) bool {
			both := func(set labels.Set) bool { return one.Matches(set) && another.Matches(set) }
			// The space stands for any value that neither term names.
			return one.Key() != another.Key() || both(nil) || slices.ContainsFunc(slices.Concat(one.ValuesUnsorted(), another.ValuesUnsorted(), []string{" "}),
				func(value string) bool { return both(labels.Set{one.Key(): value}) })
		})
	})
}
