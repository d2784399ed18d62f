//go:build e2e

package cluster

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"

	policyv1 "k8s.io/api/policy/v1"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
	"github.com/imds-proxy/imds-proxy/providers"
)

// hasRules looks for the proxy's table on the node, and for its tables, routing rules and routes in each of the pods.
func hasRules(c *node.Cluster, want bool, pods ...*node.Pod) func() error {
	return func() error {
		if tables := c.Command("nft", "list", "tables").MustOutput(); strings.Contains(tables, "imds-proxy") != want {
			return fmt.Errorf("want the proxy's rules: %t; the node has\n%s", want, tables)
		}
		for _, pod := range pods {
			if err := isEntered(pod, want); err != nil {
				return err
			}
		}
		return nil
	}
}

func isEntered(pod *node.Pod, want bool) error {
	wiring := pod.Command("sh", "-ec", "nft list tables; ip rule; ip -6 rule; ip route show table all").MustOutput()
	if strings.Contains(wiring, "imds-proxy") != want || strings.Contains(wiring, "8169") != want {
		return fmt.Errorf("want the proxy's rules: %t; %s has\n%s", want, pod.Name, wiring)
	}
	return nil
}

// callsFromPods lists the requests that the real metadata service got from anywhere but the node.
func callsFromPods(c *node.Cluster) (calls []string) {
	for _, call := range c.AWS.Calls() {
		if !strings.HasPrefix(call.Remote, lab.NodeIPv4+":") {
			calls = append(calls, fmt.Sprintf("%s %s from %s", call.Method, call.URI, call.Remote))
		}
	}
	return calls
}

func TestNoCrashEvictionOrUninstallLetsAPodThrough(t *testing.T) {
	c := shared.For(t)
	pod := servedPod(c, "guarded")
	c.AWS.ResetCalls()
	load := startTraffic(t, pod, "guarded")
	c.Eventually(load.flows())

	if err := syscall.Kill(proxyPID(t), syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	c.Eventually(load.flows()) // with the token from before

	evicted := c.AwaitRollout()
	eviction := policyv1.Eviction{ObjectMeta: evicted.ObjectMeta}
	eviction.APIVersion, eviction.Kind = "policy/v1", "Eviction"
	mustHold(t, func() error { return c.Call(http.MethodPost, node.PodPath(evicted)+"/eviction", eviction, nil) })
	c.Eventually(func() error {
		if c.AwaitRollout().UID == evicted.UID {
			return fmt.Errorf("%s has not been replaced", evicted.Name)
		}
		return nil
	})
	c.Eventually(load.flows())

	c.Command("helm", "uninstall", node.Release, "--namespace=kube-system").MustOutput()
	c.AwaitNoProxy()
	mustHold(t, isRefused(c, pod, "connection refused"))
	mustHold(t, hasRules(c, true, pod))
	if calls := callsFromPods(c); len(calls) > 0 {
		t.Fatalf("the metadata service got %s", calls[0])
	}

	// The way out, for somebody who uninstalled first.
	c.Install("mode: remove")
	mustHold(t, hasRules(c, false, pod))
}

func TestModeRemoveCleansTheNodeAndEveryPod(t *testing.T) {
	c := shared.For(t)
	c.UseCloud(providers.Azure)
	c.Install(liftingTaint)
	pod, silent := c.StartPod(node.NewPod("released", "app")), c.StartPod(node.NewPod("released", "silent"))
	if id, err := c.TryClientID(pod); err == nil {
		t.Fatalf("behind the proxy the pod got a token for %s", id)
	}
	mustHold(t, hasRules(c, true, pod, silent))
	setTaints(t, c, startupTaint, otherTaint)

	// As the manual has it, with the old pod staying beside the new one for a while.
	c.Helm("upgrade --reuse-values --set=mode=remove --set=minReadySeconds=5").MustOutput()
	c.Kubectl("rollout", "status", "--namespace=kube-system", "daemonset/"+node.Release, "--timeout=2m")
	mustHold(t, hasRules(c, false, pod, silent))
	c.AwaitRollout()
	mustHold(t, hasRules(c, false, pod, silent))
	mustHold(t, hasTaints(c, "other"))
	if id := c.ClientIDOf(pod); id != emulator.AzureNodeClientID {
		t.Errorf("without the proxy the pod got a token for %s, want the node's", id)
	}

	c.Install(liftingTaint)
	mustHold(t, hasRules(c, true, pod, silent))
	if id, err := c.TryClientID(pod); err == nil {
		t.Errorf("with the proxy back the pod got a token for %s", id)
	}
}
