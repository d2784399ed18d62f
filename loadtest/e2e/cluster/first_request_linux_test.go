//go:build e2e

package cluster

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
	"github.com/imds-proxy/imds-proxy/providers"
)

// eagerPod runs the probe as the first thing in it: by turns in its container,
// in an init container and in a postStart hook.
func eagerPod(namespace, name string, task node.Task, turn int) *corev1.Pod {
	probe := node.Probe(task, name)
	pod := podAs(namespace, name)
	switch main := &pod.Spec.Containers[0]; turn % 3 {
	case 0:
		main.Command = probe
	case 1:
		pod.Spec.InitContainers = []corev1.Container{node.NewContainer("init", probe...)}
	case 2:
		main.Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: probe}}}
	}
	return pod
}

// installOwnRoles gives each of count service accounts a role of its name, so
// that no pod profits from another's call to STS. They take the ways to it in turn.
func installOwnRoles(c *node.Cluster, namespace string, count int, ways ...providers.Via) (names []string) {
	names, values := ownRoles(c, namespace, count, ways...)
	c.Install(values, mintingTokens)
	return names
}

func ownRoles(c *node.Cluster, namespace string, count int, ways ...providers.Via) (names []string, values string) {
	values = "policy:\n  rules:\n"
	for i := range count {
		name := fmt.Sprintf("%s-%d", namespace, i)
		names = append(names, name)
		role, via := emulator.Role{ARN: name}, ways[i%len(ways)]
		if via == providers.ViaWebIdentity {
			role.Subjects = []string{emulator.Subject(namespace, name)}
		}
		c.STS.PutRole(role)
		values += fmt.Sprintf("    - {name: %[1]s, match: {namespaces: [%s], serviceAccounts: [%[1]s]}, aws: {role: %[1]s, via: %[3]s}}\n", name, namespace, via)
	}
	return names, values
}

func TestAPodsFirstInstructionGetsItsOwnAzureIdentity(t *testing.T) {
	c := shared.For(t)
	c.UseCloud(providers.Azure)
	names := []string{"in-container", "in-init", "in-hook"}
	values := "policy:\n  rules:\n"
	for _, name := range names {
		c.Azure.Attach(emulator.NewAzureIdentity(name))
		values += fmt.Sprintf("    - {name: %[1]s, match: {namespaces: [eager], serviceAccounts: [%[1]s]}, azure: [{clientId: %s}]}\n", name, lab.ClientID(name))
	}
	c.Install(values)
	for i, name := range append(names, "nobody") {
		c.CreatePod(eagerPod("eager", name, node.AzureToken, i))
	}
	for _, name := range names {
		if report := c.AwaitReport(name); report.Result != lab.ClientID(name) {
			t.Errorf("%s got %+v", name, report)
		}
	}
	if report := c.AwaitReport("nobody"); report.Err == nil {
		t.Errorf("a pod with no rule got a token for %s", report.Result)
	}
}

func TestAPodIsKnownBeforeItsAddressIsInItsStatus(t *testing.T) {
	c := shared.For(t)
	c.Install(roleRules(c, "hooked"))
	// kubelet reports no address until the hook ends, and this one takes its time.
	pod := node.NewPod("hooked", "app")
	hook := append([]string{"sh", "-c", `"$@" && sleep 20`, "hook"}, node.Probe(node.AWSCredentials, "hooked")...)
	pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: hook}}}
	c.CreatePod(pod)
	if report := c.AwaitReport("hooked"); report.Result != "hooked" {
		t.Errorf("the hook got %+v", report)
	}
	if address := c.Kubectl("get", "pod", "--namespace=hooked", "app", "--output=jsonpath={.status.podIP}"); address != "" {
		t.Errorf("the pod's status already has the address %s, so this shows nothing", address)
	}
}
