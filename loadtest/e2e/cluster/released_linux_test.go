//go:build e2e

package cluster

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/released"
)

// keepAsking sends requests from the pods, and from a routed namespace that is never entered, until the test ends.
func keepAsking(t *testing.T, c *node.Cluster, pods ...*node.Pod) {
	stranger := lab.NewNamespace(t, "a namespace that is not mounted")
	c.Node.Connect("stranger", stranger, "eth0")
	t.Cleanup(func() { c.Command("ip", "link", "delete", "stranger").MustOutput() })
	c.Node.AddAddress("stranger", "10.249.0.1/24")
	stranger.AddAddress("eth0", "10.249.0.2/24")
	stranger.AddRoute("eth0", "0.0.0.0/0", "10.249.0.1")

	var askers sync.WaitGroup
	t.Cleanup(askers.Wait)
	for _, from := range append(pods, &node.Pod{Namespace: stranger}) {
		askers.Go(func() {
			for ; t.Context().Err() == nil; time.Sleep(5 * time.Millisecond) {
				askers.Go(func() {
					ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
					defer cancel()
					_, _ = from.Try(ctx, http.MethodGet, lab.InstanceIDPath)
				})
			}
		})
	}
}

func TestAnUpgradeFromTheReleasedChartNeverOpensTheNodeAndHasAWayBack(t *testing.T) {
	c := shared.For(t)
	c.Uninstall()
	t.Cleanup(c.Uninstall)
	rules := roleRules(c, "red", "blue")
	installReleased := func() {
		c.HelmOf(released.Chart(t), "upgrade --install --force-conflicts", rules, "image: {tag: "+node.ReleasedTag+"}").MustOutput()
		wantText(t, "the image", c.AwaitRollout().Spec.Containers[0].Image, node.ReleasedTag)
	}
	installReleased()
	red, blue := c.StartPod(node.NewPod("red", "old")), c.StartPod(node.NewPod("blue", "old"))
	served := func() error { return errors.Join(hasRole(c, red, "red")(), hasRole(c, blue, "blue")()) }
	mustHold(t, served)
	keepAsking(t, c, red)

	for _, reuse := range []bool{false, true} {
		c.AWS.ResetCalls()
		upgrade := c.Helm("upgrade", rules, withCheck)
		if reuse {
			upgrade = c.Helm("upgrade --reuse-values")
		}
		if notes := upgrade.MustOutput(); strings.Contains(notes, "under 100m") != reuse {
			t.Errorf("with --reuse-values=%t the notes are:\n%s", reuse, notes)
		}
		wantText(t, "the image", c.AwaitRollout().Spec.Containers[0].Image, node.ProxyTag)
		mustHold(t, served)
		mustHold(t, hasRules(c, true, red, blue))
		if left := c.Command("ip", "address", "show", "lo").MustOutput(); strings.Contains(left, "169.254.") {
			t.Errorf("the released proxy's addresses are still there:\n%s", left)
		}

		if reuse {
			// A plain rollback waits, and the new proxy carries on.
			c.Command("helm", "rollback", node.Release, "--namespace=kube-system").MustOutput()
			c.Eventually(func() error { return contains(c.ProxyLog(), "cannot hand over") })
			mustHold(t, served)
		}
		if calls := callsFromPods(c); len(calls) > 0 {
			t.Fatalf("the metadata service got %d requests, the first %s", len(calls), calls[0])
		}

		// The way back opens the node for a while, which also shows that the check above can fail.
		c.Install("mode: remove")
		mustHold(t, hasRules(c, false, red, blue))
		c.Eventually(func() error { return contains(strings.Join(callsFromPods(c), "\n"), "from 10.249.0.2:") })
		installReleased()
		mustHold(t, served)
	}
}
