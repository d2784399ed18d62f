package scenarios

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

const includingPolicy = `
version: 1
rules:
  - {include: shop.yaml, namespaces: shop, mayClaim: {aws: [red, blue]}}
  - {name: rest, match: {namespaces: "*"}, aws: {role: default}}`

func teamFile(role string) string {
	return "version: 1\nrules: [{name: all, aws: {role: " + role + "}}]"
}

func TestAnIncludedFileReloadsAndABrokenOneRefusesOnlyItsNamespaces(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"a folder", "a ConfigMap"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t)
			config := lab.ProxyConfig{Flags: k.Flags, Policy: includingPolicy}
			// An empty text removes the file.
			put := func(text string) {
				if k.WriteFile("shop.yaml", text); text == "" {
					k.must(os.Remove(filepath.Join(filepath.Dir(k.PolicyFile), "shop.yaml")))
				}
			}
			if source == "a ConfigMap" {
				config = lab.ProxyConfig{Flags: append(k.Flags, "--policy-configmap=kube-system/policy")}
				put = func(text string) {
					data := map[string]string{"policy.yaml": includingPolicy, "shop.yaml": text}
					if text == "" {
						delete(data, "shop.yaml")
					}
					k.PutConfigMap("kube-system", "policy", data)
				}
			}
			put(teamFile("red"))
			team, other := k.StartPod(kubePod("shop", "api")), k.StartPod(kubePod("web", "api"))
			k.proxy = k.StartProxy(config)
			k.wantRole(team.Pod, "red")

			for _, c := range []struct{ text, cause string }{
				{teamFile("default"), "outside the mayClaim"},
				{"version: 1\nrule: []", `did you mean "rules"`},
				{"", "cannot be read"},
			} {
				put(c.text)
				policyExplains(t, k.Lab, "shop/api", "shop.yaml", c.cause)
				k.wantRole(team.Pod, "403 denied")
				k.wantRole(other.Pod, "default")
				k.awaitMetric(1, "imds_proxy_policy_includes_broken")

				put(teamFile("blue"))
				k.awaitMetric(0, "imds_proxy_policy_includes_broken")
				k.wantRole(team.Pod, "blue")
			}
		})
	}
}

func TestATypoInATeamsFileOpensNoneOfItsIdentitiesToViaNode(t *testing.T) {
	t.Parallel()
	l := lab.NewAzure(t, "team", "spare")
	k := kubeapi.Attach(t, l.Lab, apiserver.New())
	config := lab.ProxyConfig{Flags: k.Flags, Policy: lab.Policy(
		"  - {name: add-ons, match: {namespaces: [system]}, azure: [{via: node}]}\n",
		"  - {include: team.yaml, namespaces: [team], mayClaim: {azure: ['*']}}\n")}
	valid := lab.Policy("  - {name: all, azure: [{clientId: " + lab.ClientID("team") + "}]}\n")
	l.WriteFile("team.yaml", valid)
	pod := k.StartPod(apiserver.Pod{Namespace: "system", Name: "add-on"})
	proxy := l.StartProxy(config)
	expect := func(when, identity, want string) {
		t.Helper()
		if reply := pod.Get(lab.AzureTokenPath+"&client_id="+lab.ClientID(identity), lab.AzureHeader); !strings.Contains(reply.Body, want) {
			t.Errorf("%s, asking for %s gives %v", when, identity, reply)
		}
	}
	expect("at first", "team", "reserved for other pods")
	expect("at first", "spare", "access_token")

	l.WriteFile("team.yaml", strings.Replace(valid, "clientId", "clientld", 1))
	awaitMetric(t, proxy, 1, "imds_proxy_policy_includes_broken")
	expect("after the typo", "team", "reserved for other pods")
	expect("after the typo", "spare", "access_token")

	proxy.Stop()
	l.StartProxy(config)
	expect("after a restart", "team", "while team.yaml is broken")
}
