package report_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func TestExplainLeadsWithTheAnswerAndKeepsOnlyTheNearMissesOf500Rules(t *testing.T) {
	text := "version: 1\nrules:\n"
	for i := range 497 {
		text += fmt.Sprintf("  - {name: team-%d, match: {namespaces: [team-%[1]d]}, aws: {role: team-%[1]d}}\n", i)
		if i == 250 {
			text += "  - {name: by-account, match: {namespaces: [shop], serviceAccounts: [web]}, aws: {role: web}}\n" +
				"  - {name: by-label, match: {namespaces: [shop], podLabels: tier=db}, aws: {role: db}}\n"
		}
	}
	rules, err := policy.Parse("policy.yaml", []byte(text+"  - {name: shop, match: {namespaces: [shop]}, aws: {role: shop}}\n"))
	if err != nil {
		t.Fatal(err)
	}
	caller := policy.Caller{Pod: &policy.Pod{Namespace: "shop", Name: "api-0", ServiceAccount: "api"}}
	decision, steps := rules.Explain(caller, policy.Env{Cloud: providers.AWS, BaseRoleARN: "arn:aws:iam::111122223333:role/"})
	explanation := report.Explanation{
		Known: true, Grant: &decision.Grant,
		PodStatus: report.PodStatus{Caller: caller.Identity(), Clouds: []report.CloudStatus{{Identities: decision.Identities, Source: decision.Source}}},
	}
	for _, step := range steps {
		explanation.Rules = append(explanation.Rules, report.RuleStep{Rule: step.Rule, Matched: step.Matched, Outcome: step.Outcome})
	}

	var page strings.Builder
	explanation.Print(&page)
	lines := strings.Split(page.String(), "\n")
	if len(lines) > 12 || !strings.Contains(lines[0], "role/shop via assume-role") {
		t.Errorf("the page is long, or does not lead with the role:\n%s", &page)
	}
	for _, want := range []string{"by-account: ", "by-label: ", "shop: matches", "497 more did not match"} {
		if !strings.Contains(page.String(), want) {
			t.Errorf("the page lacks %q:\n%s", want, &page)
		}
	}
}
