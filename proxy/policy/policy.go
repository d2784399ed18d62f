// Package policy decides what a caller may have, and says why, from the rules
// of a policy file and the annotations of its pod.
package policy

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Version is the only version of the policy file.
const Version = 1

// Document is a policy as its file spells it.
type Document struct {
	Version int    `json:"version" yaml:"version"`
	Rules   []Rule `json:"rules" yaml:"rules"`
}

// clouds lists those that a rule has a key for.
var clouds = []cloud{awsCloud{}, azureCloud{}, gcpCloud{}}

// Rule says what the callers that it matches may have. An include is a Rule with
// only Include, Namespaces and MayClaim.
type Rule struct {
	Name       string   `json:"name,omitempty" yaml:"name,omitempty"`
	Include    string   `json:"include,omitempty" yaml:"include,omitempty"`
	Namespaces []string `json:"namespaces,omitempty" yaml:"namespaces,omitempty,flow"`
	Match      Match    `json:"match,omitzero" yaml:"match,omitempty"`
	Deny       bool     `json:"deny,omitempty" yaml:"deny,omitempty"`
	Fallback   bool     `json:"fallback,omitempty" yaml:"fallback,omitempty"`
	AWS        *AWS     `json:"aws,omitempty" yaml:"aws,omitempty"`
	Azure      []Azure  `json:"azure,omitempty" yaml:"azure,omitempty"`
	GCP        *GCP     `json:"gcp,omitempty" yaml:"gcp,omitempty"`
	MayClaim   MayClaim `json:"mayClaim,omitzero" yaml:"mayClaim,omitempty,flow"`
	Tokenless  bool     `json:"tokenlessCredentials,omitempty" yaml:"tokenlessCredentials,omitempty"`
	AllowPaths []string `json:"allowPaths,omitempty" yaml:"allowPaths,omitempty,flow"`
	RelayPaths []string `json:"relayPaths,omitempty" yaml:"relayPaths,omitempty,flow"`
	// NestedContainers serves containers on a bridge inside the pod as the pod. It is
	// no grant, since they get only what the pod has.
	NestedContainers bool `json:"nestedContainers,omitempty" yaml:"nestedContainers,omitempty"`

	file     string
	line     int
	included *included
	// refusal is set on the include of a broken file, and on a rule outside its cap.
	refusal *providers.Refusal
}

// Match selects callers. Every key that is set must match.
type Match struct {
	Namespaces      []string `json:"namespaces,omitempty" yaml:"namespaces,omitempty,flow"`
	NamespaceLabels string   `json:"namespaceLabels,omitempty" yaml:"namespaceLabels,omitempty"`
	ServiceAccounts []string `json:"serviceAccounts,omitempty" yaml:"serviceAccounts,omitempty,flow"`
	PodLabels       string   `json:"podLabels,omitempty" yaml:"podLabels,omitempty"`
	CIDRs           []string `json:"cidrs,omitempty" yaml:"cidrs,omitempty,flow"`

	// within is the namespaces of the include, on it and on its file's rules.
	includeNamespaces              []string
	podSelector, namespaceSelector labels.Requirements
	prefixes                       []netip.Prefix
}

// Policy is a valid list of rules. It never changes once made.
type Policy struct {
	file  string
	rules []*Rule
	hash  string
}

// Empty is the policy without rules, under which only annotations grant.
func Empty() *Policy {
	return newPolicy("", nil)
}

func newPolicy(file string, rules []*Rule) *Policy {
	p := &Policy{file: file, rules: rules}
	// This is the document's JSON, made a rule at a time to spare memory, with the
	// included rules in their places.
	sum, separator := sha256.New(), ""
	fmt.Fprintf(sum, `{"version":%d,"rules":[`, Version)
	for rule := range p.everyRule() {
		canonical, _ := json.Marshal(rule) // strings and booleans cannot fail
		fmt.Fprintf(sum, "%s%s", separator, canonical)
		if separator = ","; rule.included != nil {
			fmt.Fprint(sum, len(rule.included.rules), rule.refusal != nil)
		}
	}
	fmt.Fprint(sum, "]}")
	p.hash = hex.EncodeToString(sum.Sum(nil)[:8])
	return p
}

// Len is the number of rules, with those of included files.
func (p *Policy) Len() (n int) {
	for rule := range p.everyRule() {
		if rule.Include == "" {
			n++
		}
	}
	return n
}

// Hash is the same for files that mean the same.
func (p *Policy) Hash() string { return p.hash }

// Document gives the rules as understood: defaults filled in, lists sorted and
// spellings made uniform. The rules' lists are the policy's own: do not edit them.
func (p *Policy) Document() Document { return documentOf(p.rules, "") }

// documentOf takes the prefix off the rules' names.
func documentOf(rules []*Rule, prefix string) Document {
	d := Document{Version: Version, Rules: make([]Rule, len(rules))}
	for i, rule := range rules {
		d.Rules[i] = *rule
		d.Rules[i].Name = strings.TrimPrefix(rule.Name, prefix)
	}
	return d
}

// YAML writes the document as a policy file. The encoder takes kilobytes for each
// value that it is given, so it gets a rule at a time, and a huge one stays JSON.
func (d Document) YAML() ([]byte, error) {
	if len(d.Rules) == 0 {
		return fmt.Appendf(nil, "version: %d\nrules: []\n", d.Version), nil
	}
	out := fmt.Appendf(nil, "version: %d\nrules:\n", d.Version)
	for rule := range slices.Chunk(d.Rules, 1) {
		if compact, _ := json.Marshal(rule[0]); bytes.Count(compact, []byte(`",`)) > 20_000 {
			out = fmt.Appendf(out, "  - %s\n", compact)
			continue
		}
		var text strings.Builder
		encoder := yaml.NewEncoder(&text)
		encoder.SetIndent(2)
		if err := errors.Join(encoder.Encode(rule), encoder.Close()); err != nil {
			return nil, err
		}
		for line := range strings.Lines(text.String()) {
			out = append(append(out, "  "...), line...)
		}
	}
	return out, nil
}

// grants reports whether the rule gives more than every caller has.
func (r *Rule) grants() bool {
	return len(r.clouds()) > 0 || r.grantsExtras()
}

// grantsExtras reports whether the rule grants anything but identities.
func (r *Rule) grantsExtras() bool {
	return r.Tokenless || len(r.AllowPaths)+len(r.RelayPaths) > 0
}

// title names a rule or an include in a message.
func (r *Rule) title() string {
	if r.Include != "" {
		return "the include of " + r.Include
	}
	return fmt.Sprintf("rule %q", r.Name)
}

// label is the rule's name in a grant, and so in logs.
func (r *Rule) label() string { return cmp.Or(r.Name, r.Include) }
