package policy

import (
	"fmt"
	"net/http"
	"net/netip"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"unicode"

	"pgregory.net/rapid"

	"github.com/imds-proxy/imds-proxy/providers"
)

var (
	onAWS   = Env{Cloud: providers.AWS, BaseRoleARN: base, Sources: DefaultSources}
	onAzure = Env{Cloud: providers.Azure, Sources: DefaultSources | AADPodIdentity}
)

type pairs = map[string]string

func pod(namespace, account string, labels pairs) Caller {
	return Caller{Pod: &Pod{Namespace: namespace, Name: "pod", ServiceAccount: account, Labels: labels}}
}

func host(addr string) Caller {
	return Caller{Addr: netip.MustParseAddr(addr)}
}

// outcome is a decision in a few words: the identities, or the reason for none.
func outcome(d Decision) string {
	grant, refusal := d.Access()
	var words []string
	if refusal != nil {
		words = append(words, string(refusal.Reason))
	}
	if grant.NoIdentity != nil {
		words = append(words, string(grant.NoIdentity.Reason))
	}
	if grant.AWS != nil {
		words = append(words, string(grant.AWS.Via), strings.TrimPrefix(grant.AWS.Role, base), grant.AWS.ExternalID, grant.AWS.SessionName)
	}
	for _, id := range grant.Azure {
		words = append(words, string(id.Via), id.ClientID, id.TenantID)
	}
	return strings.Join(strings.Fields(strings.Join(words, " ")), " ")
}

func requirePlainText(t *testing.T, text string) {
	t.Helper()
	if strings.ContainsFunc(text, func(c rune) bool { return !unicode.IsPrint(c) }) {
		t.Errorf("not plain text: %q", text)
	}
}

func TestTheFirstRuleThatMatchesDecides(t *testing.T) {
	p := mustParse(t, sample(t))
	backend := pairs{"tier": "backend", "env": "prod"}
	for _, c := range []struct {
		name   string
		caller Caller
		env    Env
		want   string
	}{
		{"a denied namespace", pod("ci-7", "default", nil), onAWS, "denied"},
		{"every key matches", pod("payments", "api-1", backend), onAWS, "assume-role payments-api 007"},
		{"another namespace", pod("payments-2", "api-1", backend), onAWS, "no_identity"},
		{"another service account", pod("payments", "xapi-1", backend), onAWS, "no_identity"},
		{"a label is missing", pod("payments", "api-1", pairs{"tier": "backend"}), onAWS, "no_identity"},
		{"a bare name is completed", pod("reports", "a", nil), onAWS, "web-identity team/reports"},
		{"a bare name waits for the node", pod("reports", "a", nil), Env{Cloud: providers.AWS}, "not_ready"},
		{"an unknown cloud waits", pod("payments", "api-1", backend), Env{}, "not_ready"},
		{"a rule for the other cloud", pod("reports", "a", nil), onAzure, "no_identity"},
		{"the node's role", pod("kube-system", "ebs-csi-controller-sa", nil), onAWS, "node"},
		{"Azure identities keep their order", pod("billing", "api-", backend), onAzure,
			"managed-identity " + guidA + " federated dddddddd-2222-3333-4444-555555555555 eeeeeeee-2222-3333-4444-555555555555"},
		{"an address in range", host("192.0.2.15"), onAWS, "assume-role reports"},
		{"a mapped address", host("::ffff:198.51.100.7"), onAWS, "assume-role reports"},
		{"an IPv6 address", host("2001:db8::1"), onAWS, "assume-role reports"},
		{"an address out of range", host("192.0.2.16"), onAWS, "no_identity"},
		{"a pod never matches by address", Caller{Addr: host("192.0.2.1").Addr, Pod: &Pod{Namespace: "x"}}, onAWS, "no_identity"},
	} {
		t.Run(c.name, func(t *testing.T) {
			decision := p.Decide(c.caller, c.env)
			if got := outcome(decision); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
			if explained, _ := p.Explain(c.caller, c.env); !reflect.DeepEqual(explained, decision) {
				t.Errorf("Explain decides %+v", explained)
			}
		})
	}
}

func TestAGrantCarriesEveryKeyOfItsRule(t *testing.T) {
	p := mustParse(t, sample(t))
	got := p.Decide(pod("payments", "api-1", pairs{"tier": "backend", "env": "test"}), onAWS).Grant
	want := providers.Grant{Rule: "payments", AWS: &providers.AWSIdentity{
		Via: providers.ViaAssumeRole, Role: base + "payments-api", ExternalID: "007",
		SessionPerPod: true, SessionTags: true, PolicyARNs: []string{"arn:aws:iam::aws:policy/ReadOnlyAccess"},
	}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	got = p.Decide(host("192.0.2.1"), onAWS).Grant
	if !got.Tokenless || fmt.Sprint(got.AllowGroups, got.AllowPaths) != "[user-data] [/latest/meta-data/system]" {
		t.Errorf("got %+v", got)
	}
	if !Empty().Decide(host("192.0.2.1"), Env{Cloud: providers.AWS, Tokenless: true}).Grant.Tokenless {
		t.Error("--tokenless-credentials was lost")
	}
}

func TestTheZeroDecisionRefuses(t *testing.T) {
	if _, refusal := (Decision{}).Access(); refusal == nil {
		t.Error("it grants")
	}
}

func TestViaNodeExcludesTheIdentitiesOfOtherRules(t *testing.T) {
	p := mustParse(t, file(
		"name: a, match: {namespaces: a}, azure: [{via: node}, {clientId: "+guidA+"}]",
		"name: b, match: {namespaces: b}, azure: [{clientId: "+guidA+"}, {clientId: "+guidB+"}]"))
	if got := p.Decide(pod("a", "x", nil), onAzure).Grant.AzureReserved; len(got) != 1 || got[0].ClientID != guidB {
		t.Errorf("reserved: %+v", got)
	}
}

func TestExplainSaysWhyEachRuleDidNotMatch(t *testing.T) {
	_, steps := mustParse(t, sample(t)).Explain(pod("reports", "a", nil), onAWS)
	want := []Step{
		{"untrusted", `namespace "reports" is not in [ci-*]`, false},
		{"payments", `namespace "reports" is not in [billing, payments]`, false},
		{"reports", "matches", true},
	}
	if !reflect.DeepEqual(steps, want) {
		t.Errorf("got %+v", steps)
	}
}

func TestAPodWithoutAnIdentityIsToldWhyAndNothingOfOthers(t *testing.T) {
	p := mustParse(t, file(
		"name: secret-rule, match: {namespaces: secret, serviceAccounts: secret}, aws: {role: secret}",
		"name: paths, match: {namespaces: shop, serviceAccounts: boot}, allowPaths: user-data",
		"name: api, match: {namespaces: shop, serviceAccounts: [api, boot]}, aws: {role: secret}"))
	misplaced := pod("shop", "default", nil)
	misplaced.Pod.Annotations = pairs{annotationRoleARN: base + "r"}
	for want, caller := range map[string]Caller{
		`rule "api" is for this namespace, but service account "default" is not in [api, boot]`:   pod("shop", "default", nil),
		`add a rule with match: {namespaces: ["other"], serviceAccounts: ["default"]} and aws: {`: pod("other", "default", nil),
		`rule "api" would give it one, but comes after "paths"`:                                   pod("shop", "boot", nil),
		"counts only as a service account annotation":                                             misplaced,
		"match: {cidrs: [192.0.2.1]}":                                                             host("192.0.2.1"),
	} {
		refusal := p.Decide(caller, onAWS).Grant.NoIdentity
		if refusal.Status != http.StatusNotFound || !strings.Contains(refusal.Error(), want) || strings.Contains(refusal.Error(), "secret") {
			t.Errorf("want 404 and %q, got %d: %v", want, refusal.Status, refusal)
		}
	}
}

func TestGlobAgreesWithARegexp(t *testing.T) {
	pairs := rapid.Custom(func(t *rapid.T) [2]string {
		return [2]string{rapid.StringMatching(`[ab/*]{0,6}`).Draw(t, "pattern"), rapid.StringMatching(`[ab/]{0,7}`).Draw(t, "text")}
	})
	for seed := range 3000 {
		pair := pairs.Example(seed)
		want := regexp.MustCompile("^" + strings.ReplaceAll(pair[0], "*", ".*") + "$").MatchString(pair[1])
		if Glob(pair[0], pair[1]) != want {
			t.Fatalf("Glob(%q, %q) is not %v", pair[0], pair[1], want)
		}
	}
}

func manyRules(n int) string {
	rules := make([]string, n)
	for i := range rules {
		rules[i] = fmt.Sprintf("name: r%d, match: {namespaces: [team-%[1]d], serviceAccounts: ['api-*']}, aws: {role: r%[1]d}", i)
	}
	return file(rules...)
}

func BenchmarkParse1000Rules(b *testing.B) {
	text := manyRules(1000)
	for b.Loop() {
		mustParse(b, text)
	}
}

func BenchmarkDecideByTheLastOf1000Rules(b *testing.B) {
	p, caller := mustParse(b, manyRules(1000)), pod("team-999", "api-1", nil)
	for b.Loop() {
		p.Decide(caller, onAWS)
	}
}
