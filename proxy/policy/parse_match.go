package policy

import (
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"k8s.io/apimachinery/pkg/labels"
)

func (r *fileReader) parseMatch(match field) Match {
	if !match.isSet() {
		return Match{}
	}
	if isNull(match.value) || match.value.Kind == yaml.MappingNode && len(match.value.Content) == 0 {
		r.add(match.line, `match is empty; for every pod write namespaces: ["*"]`)
		return Match{}
	}
	before := len(r.problems)
	f := r.fields(match, matchSection)
	m := Match{
		Namespaces:      r.list(f["namespaces"], normalizeNamespaces),
		NamespaceLabels: r.parseSelector(f["namespaceLabels"]),
		ServiceAccounts: r.list(f["serviceAccounts"], normalizeServiceAccounts),
		PodLabels:       r.parseSelector(f["podLabels"]),
		CIDRs:           r.list(f["cidrs"], normalizeCIDR),
	}
	if len(r.problems) == before && len(f) == 0 {
		r.addEmpty(match) // it merged only empty mappings
	}
	m.podSelector, m.namespaceSelector = r.selectorTerms(f["podLabels"], m.PodLabels), r.selectorTerms(f["namespaceLabels"], m.NamespaceLabels)
	for _, cidr := range m.CIDRs {
		m.prefixes = append(m.prefixes, netip.MustParsePrefix(cidr)) // normalizeCIDR printed it
	}
	if len(m.CIDRs) > 0 && m.needsPod() {
		r.add(f["cidrs"].line, "cidrs is for static callers and the other keys of match are for pods, so nothing could match; split the rule")
	}
	return m
}

func (r *fileReader) selectorTerms(f field, selector string) labels.Requirements {
	if selector == "" {
		return nil
	}
	// Aliases of a long selector share its terms.
	if _, parsed := r.selectors[selector]; !parsed {
		terms, err := labels.ParseToRequirements(selector)
		if err != nil {
			r.add(f.line, "%s: %v", f.key, err)
		}
		r.selectors[selector] = terms
		r.size.values += strings.Count(selector, ",")
	}
	return r.selectors[selector]
}

// selector also takes labels as a manifest has them, as keys and values.
func (r *fileReader) parseSelector(f field) string {
	if f.isSet() && r.hasBareTag(f.value) {
		r.add(f.line, "%s starts with !, so it needs quotes", f.key)
		return ""
	}
	if !f.isSet() || f.value.Kind != yaml.MappingNode {
		return r.text(f, normalizeSelector)
	}
	entries := r.entries(f.value)
	if len(entries) == 0 {
		r.addEmpty(f)
		return ""
	}
	var terms []string
	for _, entry := range entries {
		_, err := labels.ValidatedSelectorFromSet(labels.Set{entry.key: entry.value.Value})
		if err != nil || entry.value.Kind != yaml.ScalarNode || isNull(entry.value) {
			r.add(entry.line, `%s: %s is not a label with one value; write a selector such as "tier=backend"`, f.key, quote(entry.key))
			return ""
		}
		r.checkAfterHelm(entry, asTyped)
		terms = append(terms, entry.key+"="+entry.value.Value)
	}
	slices.Sort(terms)
	return strings.Join(terms, ",")
}
