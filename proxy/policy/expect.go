package policy

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/imds-proxy/imds-proxy/providers"
)

var (
	testsSection  = section{"a file of tests", []string{"version", "annotations", "federate", "baseRoleArn", "tests"}}
	testSection   = section{"a test", []string{"name", "pod", "address", "expect"}}
	podSection    = section{"pod", []string{"namespace", "serviceAccount", "labels", "annotations", "namespaceLabels", "namespaceAnnotations", "serviceAccountAnnotations"}}
	expectSection = section{"expect", slices.Concat(cloudNames(), []string{"rule", "denied"})}
)

// Settings are those of serve that bear on a decision, as a file gives them.
type Settings struct {
	Sources     Sources
	Federate    []string
	BaseRoleARN string
	Tokenless   bool
}

// DefaultSettings are those of serve without flags.
func DefaultSettings() Settings { return Settings{Sources: DefaultSources} }

func asTyped(text string) (string, error) { return text, nil }

// read takes the settings that are given. As in the chart, an empty one is none.
func (s *Settings) read(r *report, annotations, federate, base field) {
	list := func(f field, normalize normalizer) []string {
		if isNull(f.value) {
			return nil
		}
		return r.setOrNone(f, normalize)
	}
	if annotations.given() {
		names := list(annotations, oneOf(append(sourceNames(), "none")...))
		s.Sources, _ = ParseSources(names) // without a valid name it gives none
	}
	if federate.given() {
		s.Federate = list(federate, oneOf(cloudNames()...))
	}
	if base.given() {
		if s.BaseRoleARN = ""; scalar(base.value) != "" {
			s.BaseRoleARN = r.text(base, normalBaseARN)
		}
	}
}

func (s *Settings) env(cloud string) Env {
	env := Env{Cloud: providers.CloudName(cloud), Federated: slices.Contains(s.Federate, cloud), Sources: s.Sources, BaseRoleARN: s.BaseRoleARN}
	if !env.Federated {
		env.BaseRoleARN = cmp.Or(env.BaseRoleARN, standInBaseARN)
	}
	return env
}

// TestResults is the outcome of a file of tests.
type TestResults struct {
	Passed int `json:"passed"`
	// Failures has the tests that failed, and any fault of the file itself.
	Failures Faults `json:"failures"`
}

// RunTests holds the policy to a file of what callers must get. The file's own
// settings win over those given.
func (p *Policy) RunTests(path string, stdin io.Reader, settings Settings) (TestResults, error) {
	data, err := readAtMost(path, stdin, MaxSize+1)
	if err != nil {
		return TestResults{}, fmt.Errorf("reading the tests: %w", err)
	}
	defer collectEagerly(len(data))()
	r, passed := &report{file: path}, 0
	for _, item := range r.tests(data, &settings) {
		before := len(r.faults)
		if p.runTest(r, item, &settings); r.full() {
			break
		}
		if len(r.faults) == before {
			passed++
		}
	}
	return TestResults{passed, append(Faults{}, r.sorted()...)}, nil
}

func (r *report) tests(data []byte, settings *Settings) []field {
	if len(data) > MaxSize {
		r.add(1, "the file is larger than the limit of 1 MiB; split it")
		return nil
	}
	var top map[string]field
	if root := r.readDocument(data); root != nil {
		top = r.fields(field{line: root.Line, value: root}, testsSection)
	}
	r.text(top["version"], normalVersion)
	settings.read(r, top["annotations"], top["federate"], top["baseRoleArn"])
	list := items(top["tests"])
	if len(r.faults) == 0 && (len(list) == 0 || isNull(top["tests"].value)) {
		r.add(1, `the file has no tests; under "tests:" list some, as in "- {pod: {namespace: shop}, expect: {aws: none}}"`)
	}
	if len(r.faults) > 0 {
		return nil
	}
	return list
}

func (p *Policy) runTest(r *report, item field, settings *Settings) {
	before := len(r.faults)
	f := r.fields(item, testSection)
	if len(r.faults) == before && (f["pod"].given() == f["address"].given() || !f["expect"].given()) {
		r.add(item.line, "a test needs expect, and either pod or address")
	}
	if len(r.faults) > before {
		return
	}
	caller, who := r.caller(f)
	who = cmp.Or(r.text(f["name"], normalRuleName), who)
	expect := r.fields(f["expect"], expectSection)
	if len(r.faults) == before && len(expect) == 0 {
		r.addEmpty(f["expect"])
	}
	rule, denied := r.text(expect["rule"], asTyped), r.boolean(expect["denied"])
	if len(r.faults) > before {
		return
	}

	d := p.Decide(caller, Env{Cloud: providers.None})
	if got := cmp.Or(d.Grant.Rule, "none"); rule != "" && rule != got {
		r.add(expect["rule"].line, "%s: expected the rule %s, but it has %q", who, quote(rule), got)
	}
	if expect["denied"].given() && denied != (d.Refusal != nil) {
		r.add(expect["denied"].line, "%s: expected denied: %t, but under its rule, %q, that is %t", who, denied, cmp.Or(d.Grant.Rule, "none"), !denied)
	}
	for _, c := range clouds {
		if v := c.vocabulary(); expect[v.name].given() {
			env := settings.env(v.name)
			r.expectIdentities(who, expect[v.name], p.Decide(caller, env), v, caller.Pod, env)
		}
	}
}

func (r *report) expectIdentities(who string, f field, d Decision, v *vocabulary, pod *Pod, env Env) {
	var want []string
	for _, item := range items(f) {
		if name := r.text(item, asTyped); name != "none" {
			want = append(want, name)
		}
	}
	if slices.EqualFunc(want, d.Identities, func(name, got string) bool {
		whole, _ := v.resolve(name, nil, env)
		asInMayClaim, _ := v.pattern(name) // which has a word for the pod's own service account
		return name == got || strings.EqualFold(whole, got) || fillFor(asInMayClaim, pod) == got
	}) {
		return
	}
	got := brief(d.Identities) + " from " + d.Source
	if refusal := cmp.Or(d.Refusal, d.Grant.NoIdentity); refusal != nil {
		got = "none: " + refusal.Message
	}
	r.add(f.line, "%s: expected %s in %s, but it gets %s", who, brief(quoteAll(want)), v.name, got)
}

// caller reads a test's pod or address, and names it for messages.
func (r *report) caller(test map[string]field) (Caller, string) {
	if address := test["address"]; address.given() {
		text := r.text(address, asTyped)
		addr, err := netip.ParseAddr(text)
		if err != nil && text != "" {
			r.add(address.line, "address: %s is not one address", quote(text))
		}
		return Caller{Addr: addr}, addr.String()
	}
	before := len(r.faults)
	f := r.fields(test["pod"], podSection)
	if len(r.faults) == before && !f["namespace"].given() {
		r.add(test["pod"].line, "this pod has no namespace")
	}
	pod := &Pod{
		Namespace: r.text(f["namespace"], normalNamespaces), ServiceAccount: cmp.Or(r.text(f["serviceAccount"], normalServiceAccounts), "default"),
		Labels: r.pairs(f["labels"]), Annotations: r.pairs(f["annotations"]),
		NamespaceLabels: r.pairs(f["namespaceLabels"]), NamespaceAnnotations: r.pairs(f["namespaceAnnotations"]),
		ServiceAccountAnnotations: r.pairs(f["serviceAccountAnnotations"]),
	}
	if strings.Contains(pod.Namespace+pod.ServiceAccount, "*") {
		r.add(test["pod"].line, "a test is of one pod, so its names have no *")
	}
	pod.NamespaceLabels["kubernetes.io/metadata.name"] = pod.Namespace // as the API server does
	return Caller{Pod: pod}, fmt.Sprintf("service account %s/%s", pod.Namespace, pod.ServiceAccount)
}

func (r *report) pairs(f field) map[string]string {
	values := map[string]string{}
	for key, entry := range r.mapping(f) {
		if entry.value.Kind != yaml.ScalarNode {
			r.add(entry.line, "%s needs a single value, but has %s; put it in quotes", quote(key), describe(entry.value))
		}
		values[key] = scalar(entry.value)
	}
	return values
}
