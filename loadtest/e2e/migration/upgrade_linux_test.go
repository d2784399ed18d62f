//go:build e2e

package migration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/released"
)

// The node enforces no NetworkPolicy, so this shows what they become, not what they did.
func TestRunBeforeAnUpgradeItTurnsANetworkPolicyIntoADeny(t *testing.T) {
	const own = `
policy:
  rules:
    - {include: builds.yaml, namespaces: [builds], mayClaim: {aws: [builds]}}
    - {name: store, match: {namespaces: [store]}, aws: {role: store}}
policyFiles:
  builds.yaml: "{version: 1, rules: [{name: all, aws: {role: builds}}]}"`
	c := shared.For(t)
	c.STS.PutRole(emulator.Role{ARN: "store"})
	awaitOnlyTool(c, "")
	c.HelmOf(released.Chart(t), "upgrade --install --force-conflicts", own, "image: {tag: "+node.ReleasedTag+"}").MustOutput()
	t.Cleanup(c.Uninstall)
	c.AwaitRollout()
	apply(t, c, "networkpolicies.yaml")
	api, web := c.AwaitPod("store", "api"), c.AwaitPod("store", "web")

	p := migrate(t, c)
	if got := fmt.Sprintln(p.Tool, p.Differences, p.DefaultDeny, p.PrivilegedPods); got != "none [{store/web}] [{builds}] [builds/deployment/dind]\n" {
		t.Errorf("the plan is %s", got)
	}
	check := c.Command("imds-proxy", "check", "--values=-")
	check.Stdin = strings.NewReader(p.values)
	if understood := check.MustOutput(); !strings.Contains(understood, "nestedContainers: true") {
		t.Errorf("check prints:\n%s", understood)
	}

	c.Install(own, p.values)
	if role := c.RoleOf(api); role != "store" {
		t.Errorf("the role is %s", role)
	}
	wantRefusal(t, web, lab.InstanceIDPath, "denied")
	if again := migrate(t, c); len(again.Differences)+len(again.PrivilegedPods) > 0 {
		t.Errorf("after the upgrade the plan is %+v", again)
	}
}
