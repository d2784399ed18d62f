package policy

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

const maxIncludes = 1000

// fileNameSyntax is the syntax of a ConfigMap's keys.
var fileNameSyntax = regexp.MustCompile(`^[\w.-]+$`)

// included is the result of loading an included file.
type included struct {
	rules []*Rule
	// problems say why the file is broken, or which of its rules are outside the cap.
	problems Problems
	// share is how much the file uses of maxValues, which all files of a policy share.
	share int
}

func normalizeFileName(text string) (string, error) {
	if len(text) > 253 || !fileNameSyntax.MatchString(text) || text == "." || strings.HasPrefix(text, "..") {
		return "", errors.New("is not the name of a file beside this one, or of a ConfigMap's key: use letters, digits and _.- and no folder")
	}
	return text, nil
}

func (r *fileReader) parseInclude(item field) *Rule {
	before := len(r.problems)
	if r.include != nil {
		r.add(item.line, "an included file cannot include another; put the rules here, or the include in the main policy")
		return &Rule{}
	}
	f := r.fields(item, includeSection)
	if len(r.problems) == before && !f["namespaces"].isSet() {
		r.add(item.line, "this include has no namespaces; list those that the file's rules are for")
	}
	if len(r.problems) == before && !f["mayClaim"].isSet() {
		r.add(item.line, "this include has no mayClaim; list the identities that the file and its pods may name, or write {} to allow none")
	}
	rule := &Rule{
		file: r.file, line: item.line,
		Include:    r.text(f["include"], normalizeFileName),
		Namespaces: r.list(f["namespaces"], normalizeNamespaces),
		MayClaim:   r.parseMayClaim(f["mayClaim"]),
	}
	rule.Match.includeNamespaces = rule.Namespaces
	return rule
}

// checkIncluded refuses the keys that only the main file may have.
func (r *fileReader) checkIncluded(rule *Rule) {
	switch {
	case rule.uses(isViaNode):
		r.add(rule.line, "rule %q has via: node, which only the main policy may give", rule.Name)
	case len(rule.AllowPaths)+len(rule.RelayPaths) > 0:
		r.add(rule.line, "rule %q has allowPaths or relayPaths, which open the node's metadata, so only the main policy may have them", rule.Name)
	case len(rule.Match.CIDRs) > 0:
		r.add(rule.line, "rule %q has match.cidrs, but an included file is for the pods of its namespaces", rule.Name)
	}
}

// loadIncludes reads each included file. The share is that of the main file. If together
// the files pass the limit, the largest included file counts as broken, so that no team
// can crowd out another.
func loadIncludes(rules []*Rule, share int, open func(name string) policyFile) {
	var loaded []*Rule
	for _, include := range rules {
		if include.Include == "" {
			continue
		}
		include.loadIncluded(open(include.Include), rules)
		loaded, share = append(loaded, include), share+include.included.share
		for share > maxValues {
			largest := slices.MaxFunc(loaded, func(a, b *Rule) int { return a.included.share - b.included.share })
			share -= largest.included.share
			largest.setBroken(Problems{{File: largest.file, Line: largest.line, Cause: fmt.Sprintf(
				"together the policy's files pass the limit of %d values, %d rules or 8 MiB, and %s is the largest that is included", maxValues, maxRules, largest.Include)}})
		}
	}
}

// share is the largest part that the file uses of any limit, scaled to maxValues.
func (r *fileReader) share(rules []*Rule) int {
	return min(max(r.size.values, r.size.text/(maxExpanded/maxValues), len(rules)*(maxValues/1000)/(maxRules/1000)), maxValues)
}

func (r *Rule) loadIncluded(from policyFile, mainRules []*Rule) {
	file := newFileReader(from.name)
	file.include, file.mainRules = r, mainRules
	rules := file.parseFile(from)
	if len(file.problems) > 0 {
		r.setBroken(file.firstProblems())
		return
	}
	for _, rule := range rules {
		rule.Name = r.Include + "/" + rule.Name
		file.checkWithinCap(rule, r)
	}
	r.included = &included{rules: rules, problems: file.firstProblems(), share: file.share(rules)}
}

// firstProblems returns only a few problems, since they stay in memory for every included
// file.
func (r *fileReader) firstProblems() Problems {
	const kept = 10
	problems := r.sorted()
	if len(problems) > kept {
		problems[kept].Cause = "there are more faults from here on"
	}
	return slices.Clone(problems[:min(len(problems), kept+1)])
}

func (r *Rule) setBroken(problems Problems) {
	r.included = &included{problems: problems}
	r.refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "the policy for this namespace, %s, cannot be used: %s", r.Include, problems[0]).
		WithFix("correct that file; imds-proxy check lists its faults")
}

// includedRules returns the rules of an include's file, and nil for any other rule.
func (r *Rule) includedRules() []*Rule {
	if r.included == nil {
		return nil
	}
	return r.included.rules
}

// Broken lists the problems of included files. The pods that they affect are refused, and
// the rest of the policy works.
func (p *Policy) Broken() Problems {
	var problems Problems
	for _, rule := range p.rules {
		if rule.included != nil {
			problems = append(problems, rule.included.problems...)
		}
	}
	return problems
}

// Included returns the included files that were loaded, as understood, by their names.
func (p *Policy) Included() map[string]Document {
	documents := map[string]Document{}
	for _, rule := range p.rules {
		if rule.included != nil && rule.refusal == nil {
			documents[rule.Include] = documentOf(rule.includedRules(), rule.Include+"/")
		}
	}
	return documents
}
