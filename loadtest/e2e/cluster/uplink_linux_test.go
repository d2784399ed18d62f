//go:build e2e

package cluster

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
	"github.com/imds-proxy/imds-proxy/providers"
)

// wiring describes the node's network without its pods.
func wiring(c *node.Cluster) string {
	return c.Command("sh", "-c", "{ ip rule; ip -6 rule; ip -brief address; ip route show table all; } | grep -v 'veth\\|cni0'").MustOutput()
}

// getsOut reports whether a pod can connect to the real service. A socket that is
// bound to eth0 skips the route that keeps requests inside the pod.
func getsOut(pod *node.Pod) bool {
	dialer := net.Dialer{Timeout: 500 * time.Millisecond, Control: func(_, _ string, socket syscall.RawConn) (err error) {
		controlErr := socket.Control(func(fd uintptr) { err = syscall.BindToDevice(int(fd), "eth0") })
		return errors.Join(controlErr, err)
	}}
	return pod.Do(func() error {
		conn, err := dialer.Dial("tcp", lab.MetadataIPv4+":80")
		if err == nil {
			conn.Close()
		}
		return err
	}) == nil
}

func TestUnderEBPFRoutingPodsAreServedAndKeptFromTheRealServiceThroughAnUpgrade(t *testing.T) {
	c := shared.For(t)
	c.UseNetwork(node.Network{EBPF: true, Subnet: "10.247.0.0/24"})
	c.Install("uplinkGuard: false")
	wantText(t, "the capabilities without the guard", c.Kubectl("get", "daemonset", node.Release, "--namespace=kube-system",
		"--output=jsonpath={..capabilities.add}"), `["NET_ADMIN","SYS_ADMIN"]`)
	before := wiring(c)
	outside := c.StartPod(node.NewPod("unguarded", "app"))
	if !getsOut(outside) {
		t.Fatal("the control failed: without the guard, a pod did not reach the real service either")
	}

	names := installOwnRoles(c, "ebpf", 5, providers.ViaAssumeRole)
	for i, name := range names {
		c.CreatePod(eagerPod("ebpf", name, node.AWSCredentials, i))
	}
	for _, name := range names {
		if report := c.AwaitReport(name); report.Result != name {
			t.Errorf("%s got %+v", name, report)
		}
	}
	if getsOut(outside) {
		t.Error("with the guard, a pod reached the real service")
	}

	pods := startTraffic(t, c.AwaitPod("ebpf", names[1]), names[1])
	own := startTraffic(t, &node.Pod{Namespace: c.Node}, emulator.AWSNodeRole)
	old := c.AwaitRollout()
	c.Helm("upgrade --reuse-values --set=podAnnotations.release=next").MustOutput()
	if c.AwaitRollout().UID == old.UID {
		t.Fatal("the upgrade did not replace the pod")
	}
	c.Eventually(pods.flows())
	pods.wantNoFailure(t)
	if getsOut(outside) {
		t.Error("after the upgrade, a pod reached the real service")
	}

	c.Install("mode: remove")
	own.wantNoFailure(t)
	if now := wiring(c); now != before {
		t.Errorf("the node was\n%s\nand is\n%s", before, now)
	}
	mustHold(t, hasRules(c, false))
	mustHold(t, hasRole(c, c.AwaitPod("ebpf", names[1]), emulator.AWSNodeRole))
}
