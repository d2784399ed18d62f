package load

import (
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// organisation is a generated policy of many teams, and their pods. Each team has a file.
type organisation struct {
	random *rand.Rand
	clouds *lab.Federation
	files  map[string]string
	// accounts holds the service accounts for which each team has rules.
	accounts [][]string
}

func teamName(number int) string { return fmt.Sprint("team-", number) }

// newOrganisation draws every team from the same mix of shapes, so that only the size differs.
func newOrganisation(seed uint64, teams int, clouds *lab.Federation) *organisation {
	o := &organisation{random: rand.New(rand.NewPCG(seed, 0)), clouds: clouds, files: map[string]string{}}
	var main []string
	for i := range teams {
		team := teamName(i)
		var rules, accounts, clientIDs []string
		for j := range 1 + o.random.IntN(5) {
			account := fmt.Sprint(o.pick("api", "worker", "nightly-report"), j)
			accounts, clientIDs = append(accounts, account), append(clientIDs, lab.ClientID(team+"."+account))
			rules = append(rules, o.rule(team, account))
		}
		o.accounts = append(o.accounts, accounts)
		o.files[team+".yaml"] = lab.Policy(rules...)
		if o.random.IntN(4) == 0 {
			main = append(main, fmt.Sprintf("  - {name: no-%s, match: {namespaces: [%[1]s-test]}, deny: true}\n", team))
		}
		main = append(main, fmt.Sprintf("  - {include: %s.yaml, namespaces: [%s], mayClaim: {aws: [%q], azure: [%s], gcp: [%s]}}\n",
			team, o.pick(team, team+", "+team+"-dev", team+`, "`+team+`-pr-*"`), o.pick(team+".*", "${namespace}.*"),
			strings.Join(clientIDs, ", "), emulator.GoogleEmail(team)))
	}
	o.files["policy.yaml"] = lab.Policy(append(main, "  - {name: no-claims, mayClaim: {}}\n")...)
	return o
}

func (o *organisation) pick(choices ...string) string { return choices[o.random.IntN(len(choices))] }

// rule gives an account identities in one to three clouds. The clouds refuse one account in five.
func (o *organisation) rule(team, account string) string {
	identity, subjects := team+"."+account, []string{emulator.Subject(team, account)}
	if o.random.IntN(5) > 0 {
		o.clouds.AWS.STS.PutRole(emulator.Role{ARN: identity, Subjects: subjects})
		o.clouds.Azure.Entra.PutApplication(emulator.Application{ClientID: lab.ClientID(identity), Subjects: subjects})
		o.clouds.Google.PutAccount(emulator.GoogleEmail(team), subjects...)
	}
	match := o.pick("", ", podLabels: tier=backend", `, podLabels: "tier in (backend,batch),!canary"`)
	return fmt.Sprintf("  - name: %s\n    match: {namespaces: [%s], serviceAccounts: [%q]%s}\n", account, team, account+o.pick("", "*"), match) +
		fmt.Sprintf("    azure: [{clientId: %s, via: federated}]\n", lab.ClientID(identity)) +
		o.pick("", "    aws: {role: "+identity+", via: web-identity}\n", "    aws: {role: \"${namespace}."+account+"\", via: web-identity}\n") +
		o.pick("", "", "    gcp: {serviceAccount: "+emulator.GoogleEmail(team)+"}\n")
}

// pod belongs to one of the first so many teams.
func (o *organisation) pod(name string, teams int) apiserver.Pod {
	team := o.random.IntN(teams)
	return apiserver.Pod{
		Namespace: teamName(team), Name: name, ServiceAccount: o.pick(o.accounts[team]...),
		Labels: map[string]string{"tier": "backend", "app": o.pick("shop", "search", "billing")},
	}
}
