package policy

import (
	"fmt"
	"strings"
	"testing"
)

func TestARuleThatPodsChooseKeepsTheCapThatTheyWouldHave(t *testing.T) {
	const (
		batch   = "name: batch, match: {namespaces: 'team-*', podLabels: tier=batch}"
		account = "name: account, match: {namespaces: team-a, serviceAccounts: api}"
		grant   = ", fallback: true, aws: {role: k8s.team-a.default}"
		capped  = "name: capped, mayClaim: {aws: 'k8s.${namespace}.*'}"
		include = "include: team, namespaces: team-a, mayClaim: {aws: 'k8s.*'}"
		deny    = "name: deny, deny: true"

		own, foreign = "k8s.team-a.db", "k8s.team-b.db"
		both         = own + " " + foreign
	)
	for name, c := range map[string]struct{ main, team, claimable string }{
		"by a label":                         {file(batch, capped), "", own},
		"by a service account":               {file(account, capped), "", own},
		"by a namespace's label":             {file("name: a, match: {namespaces: team-a, namespaceLabels: x}", capped), "", own},
		"with a fallback":                    {file(batch+grant, capped), "", own},
		"with an identity in another cloud":  {file(batch+", azure: {clientId: "+guidA+"}", capped), "", own},
		"through a second such rule":         {file(batch, account, capped), "", own},
		"past a deny that the pod chooses":   {file(batch, deny+", match: {podLabels: tier}", capped), "", own},
		"from an included rule":              {file(batch, include), file(capped), own},
		"from past an include":               {file(batch, include, capped), "version: 1", own},
		"within an included file":            {file(include), file(batch, capped), own},
		"from an included file to the main":  {file(include, capped), file(batch), own},
		"from a broken file":                 {file(batch, include), "rules: [", ""},
		"from a rule outside its file's cap": {file(batch, include), file("name: a, aws: {role: admin}"), ""},
		"past a rule that ignores claims":    {file(batch, "name: a, match: {namespaces: team-a}, aws: {role: a}", capped), "", own},
		"a grant above a deny":               {file(batch+grant, deny), "", ""},
		"a fixed identity above a deny":      {file(batch, account+", aws: {role: a}", deny), "", ""},
		"two rules above a deny":             {file(batch, account+grant, deny), "", ""},

		"an exemption from a deny":       {file(batch, deny), "", both},
		"its own cap stands":             {file(batch+", mayClaim: {aws: "+foreign+"}", capped), "", foreign},
		"the next rule's own cap stands": {file(batch, account+", mayClaim: {aws: "+foreign+"}", capped), "", foreign},
		"a rule for a whole namespace":   {file("name: a, match: {namespaces: team-a, serviceAccounts: '*'}", capped), "", both},
		"above one with a fallback":      {file(batch, "name: a, match: {namespaces: team-a}"+grant, capped), "", both},
		"above such a rule":              {file(batch, "name: a, match: {namespaces: team-a}", capped), "", both},
	} {
		t.Run(name, func(t *testing.T) {
			p := fromFiles(t, pairs{MainKey: c.main, "team": c.team})
			var got []string
			for _, role := range []string{own, foreign} {
				caller := asking("team-a", "api", role)
				caller.Pod.Labels, caller.Pod.NamespaceLabels = pairs{"tier": "batch"}, pairs{"x": "1"}
				if outcome(p.Decide(caller, onAWS)) == "web-identity "+role {
					got = append(got, role)
				}
			}
			if strings.Join(got, " ") != c.claimable {
				t.Errorf("the pod may claim %q, want %q", got, c.claimable)
			}
		})
	}
}

func TestExplainNamesTheCapThatARuleKeeps(t *testing.T) {
	p := mustParse(t, file("name: batch, match: {namespaces: a, podLabels: x}", "name: rest, mayClaim: {}"))
	_, steps := p.Explain(pod("a", "api", pairs{"x": "1"}), onAWS)
	if got := fmt.Sprint(steps); got != `[{batch matches, and its pods' claims are limited by [rule "rest"] true}]` {
		t.Error(got)
	}
}

func TestARuleOutsideTheCapIsFoundAtTheEndOfALargeFile(t *testing.T) {
	patterns := append(numbered(7, "'a#.${namespace}.*'"), "'payments.*'")
	p := fromFiles(t, pairs{
		MainKey: file("include: team, namespaces: " + commas(numbered(60, "pay-#")) + ", mayClaim: {aws: " + commas(patterns) + "}"),
		"team":  file(append(numbered(6000, "name: r#, match: {serviceAccounts: s#}, aws: {role: payments.s#}"), "name: last, aws: {role: billing.api}")...),
	})
	if problems := p.Broken(); len(problems) != 1 || !strings.Contains(problems[0].Cause, "billing.api") {
		t.Errorf("the problems are %v", problems)
	}
}
