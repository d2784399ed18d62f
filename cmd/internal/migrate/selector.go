package migrate

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// maxSelectors bounds the rules that one NetworkPolicy becomes. Each policy that lets
// some of its pods through can multiply them.
const maxSelectors = 64

// A selector picks the pods whose labels meet all of its requirements.
type selector labels.Requirements

func (s selector) matches(set labels.Set) bool {
	return !slices.ContainsFunc(s, func(r labels.Requirement) bool { return !r.Matches(set) })
}

func (s selector) String() string { return labels.NewSelector().Add(s...).String() }

// possible reports whether any pod could match. For each key it tries no label, each
// value that is named, and a value that is not.
func (s selector) possible() bool {
	for _, r := range s {
		onKey := slices.DeleteFunc(slices.Clone(s), func(other labels.Requirement) bool { return other.Key() != r.Key() })
		values := []string{"no label has this value"}
		for _, other := range onKey {
			values = append(values, other.ValuesUnsorted()...)
		}
		if !onKey.matches(nil) && !slices.ContainsFunc(values, func(value string) bool { return onKey.matches(labels.Set{r.Key(): value}) }) {
			return false
		}
	}
	return true
}

var opposites = map[selection.Operator]selection.Operator{
	selection.Equals: selection.NotIn, selection.In: selection.NotIn, selection.NotIn: selection.In,
	selection.Exists: selection.DoesNotExist, selection.DoesNotExist: selection.Exists,
}

// without returns selectors that together pick the pods of s that none of the others
// picks. A pod escapes another selector by failing any one of its requirements. If that
// takes too many selectors, it returns s alone, which picks more, and exact is false.
func (s selector) without(others []selector) (rest []selector, exact bool) {
	if s.possible() {
		rest = []selector{s}
	}
	for _, other := range others {
		var next []selector
		for _, part := range rest {
			if !slices.Concat(part, other).possible() {
				next = append(next, part)
				continue
			}
			for _, r := range other {
				opposite, _ := labels.NewRequirement(r.Key(), opposites[r.Operator()], r.ValuesUnsorted()) // as valid as r
				if narrower := slices.Concat(part, selector{*opposite}); narrower.possible() {
					next = append(next, narrower)
				}
			}
		}
		if rest = next; len(rest) > maxSelectors {
			return []selector{s}, false
		}
	}
	return rest, true
}
