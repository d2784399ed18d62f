//go:build e2e

package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
)

// churn runs short-lived pods of alternating roles, a few at a time, and
// hands over each one's report.
func churn(c *node.Cluster, prefix string, count int, judge func(role string, report node.Report)) {
	// A pod counts until it is gone, and the subnet has 13 addresses. If they ran out,
	// kubelet would make sandboxes again, and could stop a pod before it reports.
	const atOnce = 10
	present, reported := map[string]*corev1.Pod{}, map[string]bool{}
	for started := 0; started < count || len(present) > 0; {
		for ; started < count && len(present) < atOnce; started++ {
			name := fmt.Sprintf("%s-%d", prefix, started)
			present[name] = node.NewPod([]string{"red", "blue"}[started%2], name, node.Probe(node.AWSCredentials, name)...)
			c.CreatePod(present[name])
		}
		c.Eventually(func() error {
			var waiting []corev1.ContainerStatus
			for name, pod := range present {
				if report, found := c.TakeReport(name); found {
					judge(pod.Namespace, report)
					reported[name] = true
					return c.Call(http.MethodDelete, node.PodPath(pod), nil, nil)
				}
				var now corev1.Pod
				if err := c.Call(http.MethodGet, node.PodPath(pod), nil, &now); err != nil && reported[name] {
					delete(present, name)
					return nil
				}
				waiting = append(waiting, now.Status.ContainerStatuses...)
			}
			states, _ := json.Marshal(waiting)
			return fmt.Errorf("none of %d pods has reported or gone: %s", len(present), states)
		})
	}
}

func TestAReusedAddressNeverGetsAnotherPodsRole(t *testing.T) {
	c := shared.For(t)
	link := newAPILink(t, c)
	c.Install(roleRules(c, "red", "blue"), viaAPILink)
	c.UseNetwork(node.Network{Subnet: "10.245.0.0/28"})

	for _, delay := range []time.Duration{0, 3 * time.Second} {
		link.delay.Store(int64(delay))
		holders := map[netip.Addr]string{}
		var served, changedHands int
		churn(c, fmt.Sprint("delayed-", delay), 50, func(role string, report node.Report) {
			if before := holders[report.From]; before != "" && before != role {
				changedHands++
			}
			holders[report.From] = role
			switch {
			case report.Result == role:
				served++
			case report.Err == nil:
				t.Errorf("a pod of the role %s at %s got the role %s", role, report.From, report.Result)
			case delay == 0: // a pod that outruns its watch event by seconds may be refused
				t.Errorf("a pod of the role %s at %s got: %v", role, report.From, report.Err)
			}
		})
		t.Logf("watch delayed by %v: %d of 50 served; %d addresses changed roles %d times", delay, served, len(holders), changedHands)
		if served == 0 || changedHands < 10 {
			t.Error("too few pods were served, or reused an address, to show anything")
		}
	}
}

func TestATerminatingPodIsServedUntilItIsGone(t *testing.T) {
	c := shared.For(t)
	c.Install(roleRules(c, "leaving"))
	// It asks for the first time in its last moment, well after its deletion began.
	last := append([]string{"sh", "-c", `sleep 3 && "$@"`, "hook"}, node.Probe(node.AWSCredentials, "leaving")...)
	pod := node.NewPod("leaving", "app")
	pod.Spec.TerminationGracePeriodSeconds = new(int64(60))
	pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: last}}}
	c.StartPod(pod)
	c.DeletePod(pod)
	if report := c.AwaitReport("leaving"); report.Result != "leaving" {
		t.Errorf("the terminating pod got %+v", report)
	}
}

func TestBridgedDualStackPodsGetTheirOwnRoles(t *testing.T) {
	c := shared.For(t)
	c.Install(roleRules(c, "red", "blue"))
	c.UseNetwork(node.Network{Bridged: true, Subnet: "10.246.0.0/24", IPv6Subnet: "fd00:246::/64"})
	for _, role := range []string{"red", "blue"} {
		for family, mode := range map[string]string{"v4": "IPv4", "v6": "IPv6"} {
			name := role + "-" + family
			pod := node.NewPod(role, name, node.Probe(node.AWSCredentials, name)...)
			pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", Value: mode}}
			c.CreatePod(pod)
			if report := c.AwaitReport(name); report.Result != role {
				t.Errorf("%s got %+v", name, report)
			}
		}
	}
}
