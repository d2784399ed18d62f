package hostile

import (
	"fmt"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

const (
	teamFile                  = "hostile.yaml"
	teamAccount, quietAccount = "team", "api"

	// cycledTokens is more than the 64 that the audit log remembers of a pod.
	cycledTokens = 70
	// What the team's file grows to. Both are inside the limits of a policy.
	listedResources = 4000
	longTemplates   = 120
)

func roleARN(name string) string { return "arn:aws:iam::" + emulator.AWSAccount + ":role/" + name }

// resource is a resource of Azure or an audience of Google.
func resource(name any) string { return fmt.Sprintf("https://r%v.example", name) }

// writePolicy hands the hostile namespace to a file of its own, which is still harmless.
func (n *Node) writePolicy() {
	const relay = "    relayPaths: [/native/]\n"
	var rules []string
	for i := range QuietNamespaces {
		rules = append(rules, n.Clouds.Rule(quietName(i), quietAccount)+relay)
	}
	n.Clouds.Trust(Namespace, teamAccount)
	claims := fmt.Sprintf(`mayClaim: {aws: ["*"], azure: [%s, %s], gcp: [%s]}`,
		lab.ClientID(Namespace), lab.ClientID(MadeUp), emulator.GoogleEmail(MadeUp))
	n.files = map[string]string{"policy.yaml": lab.Policy(append(rules,
		fmt.Sprintf("  - {include: %s, namespaces: [%s], %s}\n", teamFile, Namespace, claims),
		// A team's file may not open relayed paths, so the forgers fall through to this rule.
		fmt.Sprintf("  - name: forgers\n    match: {namespaces: [%s]}\n    %s\n", Namespace, claims)+relay,
	)...)}
	n.putTeamFile(cycledTokens, 0)
}

func (n *Node) putTeamFile(resources, templates int) {
	listed := make([]string, resources)
	for i := range listed {
		listed[i] = resource(firstNumber + i)
	}
	rules := []string{fmt.Sprintf("  - name: team\n    match: {serviceAccounts: [%s]}\n    azure: [{clientId: %s, via: federated, resources: [%s]}]\n",
		teamAccount, lab.ClientID(Namespace), strings.Join(listed, ", "))}
	for i := range templates {
		// Each slash of a whole ARN could end the base ARN of a short name, so the mix costs most to compare.
		role := fmt.Sprintf("%st%d.${namespace}", strings.Repeat("a/", 240), i)
		if i%2 == 0 {
			role = roleARN(role)
		}
		rules = append(rules, fmt.Sprintf("  - {name: t%d, match: {serviceAccounts: [t%[1]d]}, aws: {role: %q, via: web-identity}}\n", i, role))
	}
	n.files[teamFile] = lab.Policy(rules...)
	n.Cluster.PutConfigMap("kube-system", "policy", n.files)
}

// ListResources has the team's file list thousands of resources, and waits for nothing.
func (n *Node) ListResources() { n.putTeamFile(listedResources, 0) }

// AddTemplates is [Node.ListResources] with the long templates too.
func (n *Node) AddTemplates() { n.putTeamFile(listedResources, longTemplates) }

// AwaitTemplates waits until [Node.AddTemplates] is in force.
func (n *Node) AwaitTemplates() {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		page := n.Proxy.Metrics()
		if lab.SumMetric(n.t, page, "imds_proxy_policy_includes_broken") > 0 {
			n.t.Fatalf("the team's file counts as broken, so its pods are refused and prove nothing:\n%s", n.CLI("status").MustOutput())
		}
		if rules := lab.SumMetric(n.t, page, "imds_proxy_policy_rules"); rules < longTemplates {
			return fmt.Errorf("the team's templates are not among the %v rules in force", rules)
		}
		return nil
	})
}
