package scenarios

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/released"
)

// upgradeTwice replaces the proxy on a healthy day, and again in an outage.
// After each it calls check, and wants no call to have been made.
func upgradeTwice(t *testing.T, l *lab.Lab, config lab.ProxyConfig, check func(), calls func() int, outage func()) {
	t.Helper()
	old := l.StartProxy(config)
	check()
	before := calls()
	for _, day := range []string{"on a healthy day", "in an outage"} {
		successor := l.StartProxy(config)
		old.Stop()
		old = successor
		check()
		if made := calls() - before; made > 0 {
			t.Fatalf("an upgrade %s made %d calls", day, made)
		}
		outage()
	}
}

func TestOnAWSAnUpgradeCallsSTSForNothingAndWorksInItsOutage(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	pods := map[string]*kubeapi.Pod{
		"red":  k.StartPod(kubePod("red", "api")),
		"irsa": k.StartPod(apiserver.Pod{Namespace: "shop", Name: "api", ServiceAccount: "api"}),
	}
	policy := lab.Policy(
		"  - {name: red, match: {namespaces: [red]}, aws: {role: red}}\n",
		"  - {name: shop, match: {namespaces: [shop]}, aws: {role: irsa, via: web-identity}}\n")

	upgradeTwice(t, k.Lab, lab.ProxyConfig{Policy: policy, Flags: k.Flags}, func() {
		for role, pod := range pods {
			if got := k.RoleOf(pod.Pod); got != role {
				t.Errorf("the pod of %s got %s", role, got)
			}
		}
	}, func() int { return k.STS.Count("") + len(k.Requests("create", "serviceaccounts/token")) },
		func() { k.STS.Inject(emulator.Fault{Down: true}) })
}

func TestOnAzureAnUpgradeKeepsTheTokensOfFortyPodsThoughNoRuleListsTheirResource(t *testing.T) {
	t.Parallel()
	api := apiserver.New()
	var (
		imds  emulator.AzureConfig
		entra = emulator.EntraConfig{Cluster: api.Cluster()}
		names []string
		rules []string
	)
	for i := range 40 {
		name := fmt.Sprint("team-", i)
		names = append(names, name)
		if i%2 == 0 {
			imds.Identities = append(imds.Identities, emulator.NewAzureIdentity(name))
			rules = append(rules, fmt.Sprintf("  - {name: %s, match: {namespaces: [%[1]s]}, azure: [{clientId: %s}]}\n", name, lab.ClientID(name)))
			continue
		}
		entra.Applications = append(entra.Applications, emulator.Application{ClientID: lab.ClientID(name), Subjects: []string{emulator.Subject(name, "api")}})
		api.PutServiceAccount(name, "api", map[string]string{
			"azure.workload.identity/client-id": lab.ClientID(name), "azure.workload.identity/tenant-id": emulator.AzureTenantID,
		})
	}
	l := lab.NewAzureWith(t, imds, entra)
	cluster := kubeapi.Attach(t, l.Lab, api)
	var pods []*lab.Pod
	for _, name := range names {
		pods = append(pods, cluster.StartPod(apiserver.Pod{Namespace: name, Name: name, ServiceAccount: "api"}).Pod)
	}

	upgradeTwice(t, l.Lab, lab.ProxyConfig{Policy: lab.Policy(rules...), Flags: cluster.Flags}, func() {
		for _, pod := range pods {
			if got := l.ClientIDOf(pod); got != lab.ClientID(pod.Name) {
				t.Errorf("%s got %s", pod.Name, got)
			}
		}
	}, func() int { return l.IMDS.Count("oauth2/token") + l.Entra.Count("") }, func() {
		l.IMDS.Inject(emulator.Fault{Path: "oauth2/token", Down: true})
		l.Entra.Inject(emulator.Fault{Down: true})
	})
}

func TestAHandedOverCredentialIsServedOnlyUnderTheNewPolicyAndTheSameSettings(t *testing.T) {
	t.Parallel()
	l, pod, old := servedPod(t)
	upgrade := func(grant string, flags ...string) {
		policy := l.WriteFile(old.Instance+".yaml", lab.Policy(pod.Rule(grant)))
		successor := l.StartProxy(lab.ProxyConfig{Flags: append(flags, "--policy="+policy)})
		old.Stop()
		old = successor
	}
	l.RoleOf(pod)

	upgrade("aws: {role: reports}")
	if reply := pod.Get(lab.RolesPath+"payments", pod.TokenHeader()); reply.Reason() != "other_identity" {
		t.Errorf("the role that the new policy takes away got %v", reply)
	}
	upgrade("aws: {role: payments}")
	if l.RoleOf(pod); l.STS.Count("payments") != 1 {
		t.Errorf("the role was fetched %d times under the same settings", l.STS.Count("payments"))
	}
	l.Cloud.Serve(lab.GatewayIPv4+":81", l.STS)
	upgrade("aws: {role: payments}", "--aws-sts-endpoint=http://"+lab.GatewayIPv4+":81")
	if l.RoleOf(pod); l.STS.Count("payments") != 2 {
		t.Error("a credential from another STS endpoint was kept")
	}
}

func TestATerminatingPodWhoseServiceAccountIsGoneIsServedAfterEachUpgrade(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]func(*testing.T) string{
		"from this release":     func(*testing.T) string { return lab.ProxyPath },
		"from the last release": func(t *testing.T) string { return released.Binary(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t)
			pod := k.StartPod(apiserver.Pod{Namespace: "red", Name: "api", ServiceAccount: "api"})
			k.SetPolicy(lab.Policy("  - {name: red, match: {namespaces: [red]}, aws: {role: red}}\n"))
			old := k.StartProxy(lab.ProxyConfig{Flags: k.Flags, Binary: first(t)})
			k.RoleOf(pod.Pod)
			pod.Object.Terminating = true
			k.PutPod(pod.Object)
			k.Delete("serviceaccounts", "red", "api")
			k.Delete("namespaces", "", "red")

			for range 2 {
				successor := k.StartProxy(lab.ProxyConfig{Flags: k.Flags})
				old.Stop()
				old = successor
				if role := k.RoleOf(pod.Pod); role != "red" {
					t.Errorf("the pod got %s", role)
				}
			}
		})
	}
}

func TestAnUpgradeRightAfterTheStateDirectoryWasEmptiedKeepsPodsTokens(t *testing.T) {
	t.Parallel()
	l, pod, old := servedPod(t)
	key, token := tokenKey(t, l.Lab), pod.TokenHeader()
	stop := keepBusy(t, pod, 300)

	files, err := filepath.Glob(filepath.Join(l.StateDir, "*"))
	for _, file := range files {
		err = errors.Join(err, os.Remove(file))
	}
	networkMust(t, err)
	l.StartProxy(lab.ProxyConfig{})
	old.WaitLog("put them back")
	old.Stop()

	if reply := pod.Get(lab.RolesPath+pod.Name, token); reply.Status != http.StatusOK || tokenKey(t, l.Lab) != key {
		t.Errorf("the key has changed, and the pod's token got %v", reply)
	}
	stop()
}
