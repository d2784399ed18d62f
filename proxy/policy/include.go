package policy

import (
	"errors"
	"fmt"
	"iter"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

const maxIncludes = 1000

// fileNameSyntax is that of a ConfigMap's keys.
var fileNameSyntax = regexp.MustCompile(`^[\w.-]+$`)

// included is what became of an included file.
type included struct {
	rules []*Rule
	// faults are those of a broken file, or of rules outside the cap.
	faults Faults
	// weight is the file's share of maxValues, which the files of a policy have together.
	weight int
}

func normalFileName(text string) (string, error) {
	if len(text) > 253 || !fileNameSyntax.MatchString(text) || text == "." || strings.HasPrefix(text, "..") {
		return "", errors.New("is not the name of a file beside this one, or of a ConfigMap's key: use letters, digits and _.- and no folder")
	}
	return text, nil
}

func (r *report) includeEntry(item field) *Rule {
	before := len(r.faults)
	if r.include != nil {
		r.add(item.line, "an included file cannot include another; put the rules here, or the include in the main policy")
		return &Rule{}
	}
	f := r.fields(item, includeSection)
	if len(r.faults) == before && !f["namespaces"].given() {
		r.add(item.line, "this include has no namespaces; list those that the file's rules are for")
	}
	if len(r.faults) == before && !f["mayClaim"].given() {
		r.add(item.line, "this include has no mayClaim; list the identities that the file and its pods may name, or write {} to allow none")
	}
	rule := &Rule{
		file: r.file, line: item.line,
		Include:    r.text(f["include"], normalFileName),
		Namespaces: r.set(f["namespaces"], normalNamespaces),
		MayClaim:   r.mayClaim(f["mayClaim"]),
	}
	rule.Match.within = rule.Namespaces
	return rule
}

// checkIncluded refuses what only the main policy may give.
func (r *report) checkIncluded(rule *Rule) {
	switch {
	case rule.uses(isViaNode):
		r.add(rule.line, "rule %q has via: node, which only the main policy may give", rule.Name)
	case len(rule.AllowPaths)+len(rule.RelayPaths) > 0:
		r.add(rule.line, "rule %q has allowPaths or relayPaths, which open the node's metadata, so only the main policy may have them", rule.Name)
	case len(rule.Match.CIDRs) > 0:
		r.add(rule.line, "rule %q has match.cidrs, but an included file is for the pods of its namespaces", rule.Name)
	}
}

// loadIncludes reads each included file. A fault in one touches no other. Past the
// limit on all files together, the largest goes, so that no team can crowd out another.
func loadIncludes(rules []*Rule, weight int, open func(name string) policyFile) {
	var loaded []*Rule
	for _, include := range rules {
		if include.Include == "" {
			continue
		}
		include.load(open(include.Include), rules)
		loaded, weight = append(loaded, include), weight+include.included.weight
		for weight > maxValues {
			largest := slices.MaxFunc(loaded, func(a, b *Rule) int { return a.included.weight - b.included.weight })
			weight -= largest.included.weight
			largest.setBroken(Faults{{File: largest.file, Line: largest.line, Cause: fmt.Sprintf(
				"together the policy's files pass the limit of %d values, %d rules or 8 MiB, and %s is the largest that is included", maxValues, maxRules, largest.Include)}})
		}
	}
}

// weight is the largest share that the file has of any limit, counted in values.
func (r *report) weight(rules []*Rule) int {
	return min(max(r.size.values, r.size.text/(maxExpanded/maxValues), len(rules)*(maxValues/1000)/(maxRules/1000)), maxValues)
}

func (r *Rule) load(from policyFile, including []*Rule) {
	file := &report{file: from.name, include: r, including: including}
	rules := file.rules(from)
	if len(file.faults) > 0 {
		r.setBroken(file.firstFaults())
		return
	}
	for _, rule := range rules {
		rule.Name = r.Include + "/" + rule.Name
		file.checkWithinCap(rule, r)
	}
	r.included = &included{rules: rules, faults: file.firstFaults(), weight: file.weight(rules)}
}

// firstFaults are few enough to keep for every included file.
func (r *report) firstFaults() Faults {
	const kept = 10
	faults := r.sorted()
	if len(faults) > kept {
		faults[kept].Cause = "there are more faults from here on"
	}
	return slices.Clone(faults[:min(len(faults), kept+1)])
}

func (r *Rule) setBroken(faults Faults) {
	r.included = &included{faults: faults}
	r.refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "the policy for this namespace, %s, cannot be used: %s", r.Include, faults[0]).
		WithFix("correct that file; imds-proxy check lists its faults")
}

// inner returns the rules of an include's file, and none for any other rule.
func (r *Rule) inner() []*Rule {
	if r.included == nil {
		return nil
	}
	return r.included.rules
}

// everyRule yields the rules in the order that they are tried: an include, and then its file's.
func (p *Policy) everyRule() iter.Seq[*Rule] {
	return func(yield func(*Rule) bool) {
		for _, rule := range p.rules {
			if !yield(rule) || !all(rule.inner(), yield) {
				return
			}
		}
	}
}

// Broken lists the faults of included files. The pods that they touch are refused,
// and the rest of the policy works.
func (p *Policy) Broken() Faults {
	var faults Faults
	for _, rule := range p.rules {
		if rule.included != nil {
			faults = append(faults, rule.included.faults...)
		}
	}
	return faults
}

// Included gives the files that were loaded, as understood, by their names.
func (p *Policy) Included() map[string]Document {
	documents := map[string]Document{}
	for _, rule := range p.rules {
		if rule.included != nil && rule.refusal == nil {
			documents[rule.Include] = documentOf(rule.inner(), rule.Include+"/")
		}
	}
	return documents
}
