package policy

import (
	"fmt"
	"strings"
	"testing"
)

var shared = file(
	"include: team.yaml, namespaces: [shop, 'shop-*'], mayClaim: {aws: 'shop.*', azure: "+guidA+"}",
	"include: other.yaml, namespaces: other, mayClaim: {aws: 'other.*'}",
	"name: closed, match: {namespaces: closed}, mayClaim: {}",
	"name: convention, match: {namespaceLabels: identity=managed}, aws: {role: 'k8s.${namespace}.${serviceAccount}'}",
	"name: rest, match: {namespaces: '*'}, mayClaim: {aws: ['k8s.${namespace}.*']}")

func fromFiles(t testing.TB, files pairs) *Policy {
	t.Helper()
	data := map[string][]byte{}
	for name, text := range files {
		data[name] = []byte(text)
	}
	p, err := FromConfigMap("system/policy", data)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func withTeam(t testing.TB, text string) *Policy {
	t.Helper()
	return fromFiles(t, pairs{MainKey: shared, "team.yaml": text, "other.yaml": file("name: api, aws: {role: other.api}")})
}

func asking(namespace, account, role string) Caller {
	c := pod(namespace, account, nil)
	c.Pod.ServiceAccountAnnotations = pairs{annotationRoleARN: role}
	return c
}

func managed(namespace, account string) Caller {
	c := pod(namespace, account, nil)
	c.Pod.NamespaceLabels = pairs{"identity": "managed"}
	return c
}

func TestATeamMayServeItsNestedContainers(t *testing.T) {
	p := withTeam(t, file("name: builds, match: {serviceAccounts: builder}, nestedContainers: true"))
	for account, want := range map[string]bool{"builder": true, "api": false} {
		if rule, _ := p.RuleOf(pod("shop", account, nil)); rule.NestedContainers != want || len(p.Broken()) > 0 {
			t.Errorf("%s has the rule %+v, and the faults are %v", account, rule, p.Broken())
		}
	}
}

func TestASharedPolicyDecides(t *testing.T) {
	p := withTeam(t, file(
		"name: api, match: {namespaces: '*', serviceAccounts: api}, aws: {role: shop.api}, azure: {clientId: "+guidA+"}",
		"name: narrow, match: {serviceAccounts: narrow}, mayClaim: {aws: ['*.read']}",
		"name: greedy, match: {serviceAccounts: greedy}, fallback: true, aws: {role: other.api}",
		"name: wrong-cloud, match: {serviceAccounts: both}, aws: {role: shop.api}, azure: {clientId: "+guidB+"}",
		"name: foreign, match: {serviceAccounts: foreign}, aws: {role: 'arn:aws:iam::444455556666:role/shop.api'}",
		"name: whole, match: {serviceAccounts: whole}, aws: {role: '"+base+"shop.api'}"))
	unconsented := annotated(pairs{AnnotationRole: "k8s.web.x"}, nil, nil)
	unconsented.Pod.Namespace = "web"
	for _, c := range []struct {
		name       string
		caller     Caller
		want, rule string
	}{
		{"an included rule grants", pod("shop-eu", "api", nil), "assume-role shop.api", "team.yaml/api"},
		{"names are each file's own", pod("other", "api", nil), "assume-role other.api", "other.yaml/api"},
		{"only in its namespaces", pod("shopping", "api", nil), "no_identity", "rest"},
		{"an unmatched pod goes on", managed("shop", "web"), "assume-role k8s.shop.web", "convention"},
		{"but its annotations stay capped", asking("shop", "web", "k8s.shop.web"), "no_consent", "rest"},
		{"inside both caps", asking("shop", "narrow", "shop.read"), "web-identity shop.read", "team.yaml/narrow"},
		{"outside the rule's", asking("shop", "narrow", "shop.write"), "no_consent", "team.yaml/narrow"},
		{"outside the include's", asking("shop", "narrow", "other.read"), "no_consent", "team.yaml/narrow"},
		{"a rule outside the cap refuses", managed("shop", "greedy"), "denied", "team.yaml/greedy"},
		{"in whichever cloud", pod("shop", "both", nil), "denied", "team.yaml/wrong-cloud"},
		{"a pattern stays in the base ARN", pod("shop", "foreign", nil), "no_consent", "team.yaml/foreign"},
		{"and fits an ARN there", pod("shop", "whole", nil), "assume-role shop.api", "team.yaml/whole"},
		{"a template is filled", managed("web", "a.b"), "assume-role k8s.web.a.b", "convention"},
		{"unless that is too long", managed("web", strings.Repeat("a", 60)), "no_identity", "convention"},
		{"a pattern is filled", asking("web", "a", "k8s.web.x"), "web-identity k8s.web.x", "rest"},
		{"with the whole namespace", asking("web", "a", "k8s.web-b.x"), "no_consent", "rest"},
		{"consent still applies", unconsented, "no_consent", "rest"},
		{"an empty cap allows nothing", asking("closed", "a", "k8s.closed.x"), "no_consent", "closed"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if d := p.Decide(c.caller, onAWS); outcome(d) != c.want || d.Grant.Rule != c.rule {
				t.Errorf("got %q by %q: %v", outcome(d), d.Grant.Rule, d.Grant.NoIdentity)
			}
		})
	}
	leftOut := annotated(nil, pairs{annotationClientID: guidA}, nil)
	leftOut.Pod.Namespace = "web"
	if d := p.Decide(leftOut, onAzure); outcome(d) != "no_consent" || !strings.Contains(d.Grant.NoIdentity.Message, "has azure: []") {
		t.Errorf("a cloud that is left out gives %q: %v", outcome(d), d.Grant.NoIdentity)
	}
	if problems := p.Broken(); len(problems) != 2 || !strings.HasPrefix(problems.Error(), `team.yaml:5: rule "team.yaml/greedy" names "other.api"`) {
		t.Errorf("broken: %v", problems)
	}
	if warnings := strings.Join(p.Warnings(), "\n"); !strings.Contains(warnings, `team.yaml:7: rule "team.yaml/foreign" names`) || strings.Contains(warnings, "team.yaml:3") {
		t.Errorf("warnings: %s", warnings)
	}
}

func TestABrokenFileRefusesItsNamespacesAndNoOthers(t *testing.T) {
	cases := map[string]*Policy{"no such key": fromFiles(t, pairs{MainKey: shared, "other.yaml": file("name: api, aws: {role: other.api}")})}
	for cause, text := range map[string]string{
		"file is empty":          "",
		"not valid YAML":         "version: 1\nrules: [",
		"cannot include another": shared,
		"via: node":              file("name: a, azure: {via: node}"),
		"allowPaths":             file("name: a, allowPaths: user-data"),
		"relayPaths":             file("name: a, relayPaths: /a/"),
		"match.cidrs":            file("name: a, match: {cidrs: 10.0.0.1}, deny: true"),
		`of rule "convention"`:   file("name: a, aws: {role: '${namespace}.x.y'}"),
		"limit of 1 MiB":         strings.Repeat("#", maxFileSize+1),
	} {
		cases[cause] = withTeam(t, text)
	}
	for cause, p := range cases {
		d := p.Decide(managed("shop", "api"), onAWS)
		if outcome(d) != "denied" || !strings.Contains(d.Refusal.Message, cause) || !strings.Contains(p.Broken().Error(), cause) {
			t.Errorf("%s: got %q: %v", cause, outcome(d), d.Refusal)
		}
		if got := outcome(p.Decide(pod("other", "api", nil), onAWS)); got != "assume-role other.api" {
			t.Errorf("%s: another team gets %q", cause, got)
		}
	}
}

func TestTheHashCoversIncludedFiles(t *testing.T) {
	seen := map[string]bool{}
	for _, text := range []string{"", "version: 1", file("name: a, deny: true"), file("name: a"), file("name: a, mayClaim: {}")} {
		seen[withTeam(t, text).Hash()] = true
	}
	if len(seen) != 5 || !seen[withTeam(t, "# the same\r\nversion: 1\r\nrules:\r\n  name: a").Hash()] {
		t.Errorf("hashes: %v", seen)
	}
}

func TestExplainShowsOnlyTheFileOfThePodsNamespace(t *testing.T) {
	_, steps := withTeam(t, file("name: secret, deny: true")).Explain(pod("other", "a", nil), onAWS)
	if got := fmt.Sprint(steps); strings.Contains(got, "secret") || !strings.HasSuffix(got, "mayClaim applies false} {other.yaml/api matches true}]") {
		t.Error(got)
	}
}

func TestANamespaceNamedArnGetsNoARN(t *testing.T) {
	p := mustParse(t, file("name: a, mayClaim: {aws: '${namespace}:*'}"))
	if got := outcome(p.Decide(asking("arn", "a", base+"admin"), onAWS)); got != "no_consent" {
		t.Error(got)
	}
	p = mustParse(t, file("name: a, match: {namespaces: '*'}, aws: {role: '${namespace}:aws:iam::111122223333:${serviceAccount}/admin'}"))
	if got := outcome(p.Decide(pod("arn", "role", nil), onAWS)); got == "assume-role admin" {
		t.Error(got)
	}
}

func TestAConfigMapNeedsItsMainKey(t *testing.T) {
	if _, err := FromConfigMap("system/policy", map[string][]byte{"policy.yml": []byte(shared)}); err == nil || !strings.Contains(err.Error(), "has no key policy.yaml") {
		t.Error(err)
	}
}

func TestChoosingToMatchARuleLiftsNoCap(t *testing.T) {
	for name, first := range map[string]string{
		"a fallback template":     "match: {namespaceLabels: identity}, fallback: true, aws: {role: 'k8s.${namespace}'}",
		"a rule that names none":  "match: {namespaceLabels: identity}",
		"a service account's own": "match: {namespaces: '*', serviceAccounts: api}, fallback: true, aws: {role: 'k8s.${namespace}'}",
	} {
		for _, later := range []string{"name: rest, mayClaim: {aws: 'k8s.${namespace}.*'}", "include: team, namespaces: web, mayClaim: {aws: 'k8s.${namespace}.*'}"} {
			p := fromFiles(t, pairs{MainKey: file("name: first, "+first, "name: second, match: {namespaceLabels: identity}", later), "team": "version: 1"})
			for role, want := range map[string]string{"k8s.shop.api": "no_consent", "k8s.web.api": "web-identity k8s.web.api"} {
				caller := managed("web", "api")
				caller.Pod.ServiceAccountAnnotations = pairs{annotationRoleARN: role}
				if got := outcome(p.Decide(caller, onAWS)); got != want {
					t.Errorf("%s above %s: asking for %s gives %q", name, later, role, got)
				}
			}
		}
	}
	caller := managed("web", "api")
	caller.Pod.ServiceAccountAnnotations = pairs{annotationClientID: guidA}
	if got := outcome(withTeam(t, "version: 1").Decide(caller, onAzure)); got != "no_consent" {
		t.Errorf("a template in one cloud opens another: %s", got)
	}
	for grant, want := range map[string]string{"aws: {role: '${namespace}'}": "no_consent", "deny: false": "federated " + guidA} {
		p := mustParse(t, file("name: a, match: {namespaceLabels: identity}, "+grant, "name: rest, deny: true"))
		if got := outcome(p.Decide(caller, onAzure)); got != want {
			t.Errorf("%s above a deny gives %q", grant, got)
		}
	}
}

func TestANamespaceNamedAfterTheBaseARNsPathGetsNothingUnderIt(t *testing.T) {
	env := onAWS
	env.BaseRoleARN += "K8s/"
	capped := mustParse(t, file("name: a, mayClaim: {aws: '"+base+"${namespace}/*'}"))
	given := mustParse(t, granting("aws: {role: a}")+"- {name: b, match: {namespaces: '*'}, aws: {role: '"+base+"${namespace}/${serviceAccount}'}}")
	for _, p := range []*Policy{capped, given} {
		for namespace, want := range map[string]int{"k8s": 0, "web": 1} {
			if got := p.Decide(asking(namespace, "a", base+namespace+"/a"), env).Identities; len(got) != want {
				t.Errorf("%s gets %v", namespace, got)
			}
		}
	}
}

func TestCheckWarnsOfCapsThatLetTwoFilesNameTheSame(t *testing.T) {
	p := fromFiles(t, pairs{
		MainKey: file("include: a, namespaces: 'a*', mayClaim: {aws: 'k.*'}", "include: b, namespaces: b, mayClaim: {aws: 'k.*'}"),
		"a":     file("name: r, aws: {role: 'k.${namespace}.${serviceAccount}'}"), "b": file("name: r, aws: {role: 'k.all.${namespace}'}"),
	})
	if warnings := strings.Join(p.Warnings(), "\n"); len(p.Broken()) > 0 || !strings.Contains(warnings, `can reach through "k.*" of the include of a`) {
		t.Errorf("the problems are %v, and the warnings %s", p.Broken(), warnings)
	}
}
