package policy

import (
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"k8s.io/apimachinery/pkg/labels"
)

var (
	topSection      = section{"the top level", []string{"version", "rules"}}
	ruleSection     = section{"a rule", slices.Concat([]string{"name", "match", "deny", "fallback"}, cloudNames(), []string{"mayClaim", "tokenlessCredentials", "allowPaths", "relayPaths", "nestedContainers"})}
	matchSection    = section{"match", []string{"namespaces", "namespaceLabels", "serviceAccounts", "podLabels", "cidrs"}}
	includeSection  = section{"an include", []string{"include", "namespaces", "mayClaim"}}
	mayClaimSection = section{"mayClaim", cloudNames()}
)

// sections lists every kind of mapping.
func sections() []section {
	list := []section{topSection, ruleSection, matchSection, includeSection, mayClaimSection}
	for _, c := range clouds {
		list = append(list, c.spec().section)
	}
	return list
}

// parseFile returns a file's rules. They are valid only if no problem was recorded.
func (r *fileReader) parseFile(from policyFile) []*Rule {
	defer collectEagerly(from.size)()
	root := from.root(r)
	if root == nil {
		return nil
	}
	rules := r.parseDocument(root)
	r.lines, r.selectors = nil, nil // free their memory
	if len(r.problems) == 0 {
		r.checkCollisions(rules)
	}
	return rules
}

func (r *fileReader) parseDocument(root *yaml.Node) []*Rule {
	top := r.fields(field{line: root.Line, value: root}, topSection)
	if top == nil {
		return nil
	}
	if !top["version"].isSet() {
		r.add(root.Line, `the version is missing; start the file with "version: 1"`)
	} else if r.text(top["version"], normalizeVersion) == "" {
		return nil // another version's rules would only give misleading problems
	}
	if !top["rules"].isSet() || isNull(top["rules"].value) {
		return nil
	}
	list := items(top["rules"])
	if len(list) > maxRules {
		r.add(list[maxRules].line, "the file passes the limit of %d rules; use wildcards or templates in place of many rules", maxRules)
		return nil
	}
	rules := make([]*Rule, 0, len(list))
	lines, includes := map[string]int{}, 0
	for i, item := range list {
		list[i] = field{} // lets the rule's nodes be freed
		if r.full() || !r.ruleWithinLimits(item) {
			continue
		}
		if hasKey(item, "include") {
			if includes++; includes == maxIncludes+1 {
				r.add(item.line, "the file passes the limit of %d includes", maxIncludes)
			}
			rules = append(rules, r.parseInclude(item))
			continue
		}
		rule := r.parseRule(item)
		if first, taken := lines[rule.Name]; taken && rule.Name != "" {
			r.add(rule.line, "the rule on line %d is also named %q; logs and sessions need each rule to have its own name", first, rule.Name)
		} else {
			lines[rule.Name] = rule.line
		}
		rules = append(rules, rule)
	}
	return rules
}

func (r *fileReader) parseRule(item field) *Rule {
	before := len(r.problems)
	f := r.fields(item, ruleSection)
	if len(r.problems) == before && !f["name"].isSet() {
		r.add(item.line, "this rule has no name; add one, as in \"name: payments\"")
	}
	keysValid := len(r.problems) == before
	rule := &Rule{
		file:      r.file,
		line:      item.line,
		Name:      r.text(f["name"], normalizeRuleName),
		Deny:      r.boolean(f["deny"]),
		Fallback:  r.boolean(f["fallback"]),
		Tokenless: r.boolean(f["tokenlessCredentials"]),

		NestedContainers: r.boolean(f["nestedContainers"]),
	}
	for _, c := range clouds {
		if identity := f[c.spec().name]; identity.isSet() {
			c.parse(r, identity, rule)
		}
	}
	rule.RelayPaths, rule.AllowPaths = r.optionalList(f["relayPaths"], normalizeRelayPath), r.optionalList(f["allowPaths"], normalizeAllowedPath)
	before = len(r.problems)
	rule.MayClaim, rule.Match = r.parseMayClaim(f["mayClaim"]), r.parseMatch(f["match"])
	if r.include != nil {
		rule.Match.includeNamespaces = r.include.Namespaces
		r.checkIncluded(rule)
	}
	// A misspelt key is one problem. Checking further would also report the intended key as
	// missing.
	if keysValid && len(r.problems) == before {
		r.checkRule(rule, f)
	}
	return rule
}

// checkRule refuses keys that could have no effect, and grants that any pod
// author could take.
func (r *fileReader) checkRule(rule *Rule, f map[string]field) {
	m := &rule.Match
	switch {
	case rule.Deny && (rule.grants() || rule.Fallback):
		r.add(f["deny"].line, "rule %q has deny and a grant, which could have no effect; remove one of them", rule.Name)
	case rule.Deny && rule.NestedContainers:
		r.add(f["nestedContainers"].line, "rule %q has deny, so nestedContainers could have no effect; remove one of them", rule.Name)
	case rule.Fallback && !slices.ContainsFunc(cloudNames(), func(key string) bool { return f[key].isSet() }):
		r.add(f["fallback"].line, "rule %q has fallback but no identity to fall back on; add %s, or remove fallback", rule.Name, strings.Join(cloudNames(), " or "))
	case rule.MayClaim != nil && (rule.Deny || len(m.CIDRs) > 0):
		r.add(f["mayClaim"].line, "mayClaim has no effect with deny or match.cidrs, under which no annotation is read; remove it")
	case len(m.CIDRs) > 0 && rule.hasTemplate():
		r.add(rule.line, "rule %q has a template, but static callers have no namespace to fill it with", rule.Name)
	case rule.grants() || len(rule.MayClaim) > 0 && r.include == nil:
		r.checkBoundary(rule, f["match"].line)
	}
}

// checkBoundary refuses a rule whose grant anyone could take by choosing to match it. A
// mayClaim counts as a grant here, since it replaces the mayClaim of any later rule.
func (r *fileReader) checkBoundary(rule *Rule, line int) {
	m := &rule.Match
	named := len(m.Namespaces)+len(m.includeNamespaces)+len(m.CIDRs) > 0
	switch {
	case !named && m.NamespaceLabels == "" && rule.grants():
		r.add(rule.line, "rule %q is a grant that any pod author could claim; add match.namespaces, or match.cidrs for static callers", rule.Name)
	case !named && m.NamespaceLabels != "" && !slices.ContainsFunc(m.namespaceSelector, isPositive):
		r.add(line, "rule %q has namespaceLabels that a namespace without labels satisfies; add a term such as identity=managed, or name the namespaces", rule.Name)
	case !m.isOptIn() || rule.grantsOnlyTemplates():
		// Nobody can choose to match the rule, or whoever does gets only their own identities.
	case m.NamespaceLabels != "":
		r.add(line, "rule %q matches by namespaceLabels, which some users can choose, so all that it grants must contain ${namespace}; use a template, or name the namespaces", rule.Name)
	default:
		r.add(line, `rule %q narrows the namespace "*" by labels or service accounts, which any pod author could choose; name the namespaces`, rule.Name)
	}
}

// isPositive reports whether a term of a selector needs a label to be present.
func isPositive(term labels.Requirement) bool { return !term.Matches(labels.Set{}) }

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
		m.prefixes = append(m.prefixes, netip.MustParsePrefix(cidr)) // normalizeCIDR has checked it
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
		count := strings.Count(selector, ",")
		r.size.values += count
		r.termCount += count
		if r.termCount > maxSelectorTerms {
			r.add(f.line, "together the file's selectors pass the limit of %d terms", maxSelectorTerms)
			return nil
		}
		terms, err := labels.ParseToRequirements(selector)
		if err != nil {
			r.add(f.line, "%s: %v", f.key, err)
		}
		r.selectors[selector] = terms
	}
	return r.selectors[selector]
}

// parseSelector takes a label selector as text, or as keys and values as in a manifest.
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

// Fits checks the rules against --callers, which is static or else kubernetes. It returns
// Problems for the rules that could have no effect.
func (p *Policy) Fits(static bool) error {
	problems := &problemList{file: p.file}
	for _, rule := range p.rules {
		switch {
		case !static && len(rule.Match.CIDRs) > 0:
			problems.add(rule.line, "rule %q has match.cidrs, which needs --callers static; under Kubernetes match by namespaces", rule.Name)
		case static && rule.Match.needsPod():
			problems.add(rule.line, "%s matches namespaces, serviceAccounts or podLabels, which need --callers kubernetes; match static callers by cidrs", rule.title())
		case static && rule.uses(ExchangesToken):
			problems.add(rule.line, "rule %q has a via that exchanges a token, which needs a service account and so --callers kubernetes", rule.Name)
		}
	}
	return problems.err()
}
