package policy

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"k8s.io/apimachinery/pkg/labels"
)

// Parse reads a policy that has no files beside it. The name stands for the file in
// messages. The error is of type Problems.
func Parse(name string, data []byte) (*Policy, error) {
	return assemble(textFile(name, data, nil), func(included string) policyFile {
		return textFile(included, nil, fmt.Errorf("%s is in no folder; give the policy as a file", name))
	})
}

// policyFile is the main file of a policy, or an included one.
type policyFile struct {
	name string
	size int
	// root returns nil after a problem.
	root func(*fileReader) *yaml.Node
}

// textFile is a file's content, or why it could not be read.
func textFile(name string, data []byte, err error) policyFile {
	return policyFile{name, len(data), func(r *fileReader) *yaml.Node {
		if err != nil {
			r.add(1, "the file cannot be read: %v", err)
			return nil
		}
		return r.readPolicyYAML(data)
	}}
}

// assemble makes a policy of its files. Only a problem in the main one is an error.
func assemble(main policyFile, open func(name string) policyFile) (*Policy, error) {
	r := &fileReader{file: main.name}
	rules := r.parseFile(main)
	if err := r.err(); err != nil {
		return nil, err
	}
	loadIncludes(rules, r.share(rules), open)
	return newPolicy(main.name, rules), nil
}

// rules reads a file.
func (r *fileReader) parseFile(from policyFile) []*Rule {
	defer collectEagerly(from.size)()
	root := from.root(r)
	if root == nil {
		return nil
	}
	r.selectors = map[string]labels.Requirements{}
	rules := r.parseDocument(root)
	if r.lines, r.selectors = nil, nil; len(r.problems) == 0 {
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
		list[i] = field{} // the rules take the memory of their nodes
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
	// A misspelt key is one problem, not also the lack of the key that was meant.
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

// checkBoundary refuses a rule that gives the same to whoever chooses to match it. A
// mayClaim gives too, since it takes the place of any later rule's.
func (r *fileReader) checkBoundary(rule *Rule, line int) {
	m := &rule.Match
	named := len(m.Namespaces)+len(m.includeNamespaces)+len(m.CIDRs) > 0
	switch {
	case !named && m.NamespaceLabels == "" && rule.grants():
		r.add(rule.line, "rule %q is a grant that any pod author could claim; add match.namespaces, or match.cidrs for static callers", rule.Name)
	case !named && m.NamespaceLabels != "" && !slices.ContainsFunc(m.namespaceSelector, isPositive):
		r.add(line, "rule %q has namespaceLabels that a namespace without labels satisfies; add a term such as identity=managed, or name the namespaces", rule.Name)
	case !m.isOptIn() || rule.grantsOnlyTemplates():
	case m.NamespaceLabels != "":
		r.add(line, "rule %q matches by namespaceLabels, which some users can choose, so all that it grants must contain ${namespace}; use a template, or name the namespaces", rule.Name)
	default:
		r.add(line, `rule %q narrows the namespace "*" by labels or service accounts, which any pod author could choose; name the namespaces`, rule.Name)
	}
}

func isPositive(term labels.Requirement) bool { return !term.Matches(labels.Set{}) }
