package scenarios

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// nestedPolicy is kubePolicy, in which the pods of red opt in.
var nestedPolicy = strings.Replace(kubePolicy, "aws: {role: red}", "aws: {role: red}, nestedContainers: true", 1)

func (k *kubeLab) startNested() *kubeLab {
	k.t.Helper()
	k.proxy = k.StartProxy(lab.ProxyConfig{Policy: nestedPolicy, Flags: k.Flags})
	return k
}

// The bridge inside a pod, and its addresses.
const (
	nestedBridge = "docker0"
	nestedIPv4   = "172.17.0.1"
	nestedIPv6   = "fd00:17::1"
)

// nest starts a container in the pod, as Docker in Docker does.
func nest(t *testing.T, pod *lab.Pod) *lab.Namespace {
	t.Helper()
	networkNeedsIPv6(t)
	pod.Sysctl("net/ipv4/ip_forward", "1")
	pod.Sysctl("net/ipv6/conf/all/forwarding", "1")
	pod.AddBridge(nestedBridge)
	pod.AddAddress(nestedBridge, nestedIPv4+"/16")
	pod.AddAddress(nestedBridge, nestedIPv6+"/64")
	pod.AddChain(
		nftables.Chain{Name: "masquerade", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource},
		[]expr.Any{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("eth0\x00")}, &expr.Masq{}})

	container := lab.NewNamespace(t, "a container in "+pod.Name)
	pod.Connect("veth0", container, "eth0")
	networkMust(t, pod.Netlink.LinkSetMaster(pod.Link("veth0"), pod.Link(nestedBridge)))
	joinNested(pod, container, "eth0", 2, pod.Link(nestedBridge).Attrs().HardwareAddr)
	pod.Serve(":81", saying("the pod"))
	expectSays(t, container, "http://"+nestedIPv4+":81", "the pod")
	return container
}

// joinNested gives a link addresses of the pod's bridge, and routes the metadata addresses to that bridge.
func joinNested(pod *lab.Pod, n *lab.Namespace, link string, host int, gatewayMAC net.HardwareAddr) {
	for _, family := range [][3]string{{nestedIPv4, "/16", lab.MetadataIPv4 + "/32"}, {nestedIPv6, "/64", lab.MetadataIPv6 + "/128"}} {
		gateway, length, metadata := family[0], family[1], family[2]
		address := fmt.Sprint(strings.TrimSuffix(gateway, "1"), host)
		n.AddAddress(link, address+length)
		n.AddNeighbour(link, gateway, gatewayMAC)
		n.AddRoute(link, metadata, gateway)
		pod.AddNeighbour(nestedBridge, address, n.Link(link).Attrs().HardwareAddr)
	}
}

func setBridgeNetfilter(n *lab.Namespace, value string) {
	if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
		n.Sysctl("net/bridge/bridge-nf-call-iptables", value)
		n.Sysctl("net/bridge/bridge-nf-call-ip6tables", value)
	}
}

func TestNestedContainersAreServedAsTheirPodOnlyIfItsRuleSaysSo(t *testing.T) {
	t.Parallel()
	for name, value := range map[string]string{"with bridge-netfilter": "1", "without bridge-netfilter": "0"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t).startNested()
			optedIn, other := k.StartPod(kubePod("red", "builds")), k.StartPod(kubePod("blue", "other"))
			setBridgeNetfilter(optedIn.Namespace, value)
			setBridgeNetfilter(other.Namespace, value)

			// The container asks before its pod ever has.
			awaitAtBoth(t, k.AWS, nest(t, optedIn.Pod), "red")
			expectAtBoth(t, k.AWS, optedIn.Namespace, "red")
			expectAtBoth(t, k.AWS, other.Namespace, "blue")
			for _, client := range clientsIn(t, k.AWS, nest(t, other.Pod)) {
				client.expectNoConnection(80, lab.ListenerPort)
			}
			expectOnlyTheNodeCalled(t, &k.IMDS.Service)
		})
	}
}

func TestNestedContainersFollowThePolicyAndOutliveAnUpgradeAndAFlush(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	pod := k.StartPod(runningPod("red", "builds"))
	container := nest(t, pod.Pod)
	expectAtBoth(t, k.AWS, container, connectionRefused)

	k.SetPolicy(nestedPolicy)
	awaitAtBoth(t, k.AWS, container, "red")

	for range 3 {
		old := k.proxy
		k.proxy = k.LaunchProxy(lab.ProxyConfig{Flags: k.Flags})
		for k.proxy.CheckReady() != nil {
			expectAtBoth(t, k.AWS, container, "red")
		}
		old.Stop()
		expectAtBoth(t, k.AWS, container, "red")
	}

	pod.EditRules((*nftables.Conn).FlushRuleset)
	awaitAtBoth(t, k.AWS, container, "red")

	kept := container.Dial(lab.MetadataIPv4 + ":80")
	request := credentialsRequest(&lab.Pod{Namespace: container})
	request.Path = lab.RolesPath + "red"
	k.SetPolicy(kubePolicy)
	awaitAtBoth(t, k.AWS, container, connectionRefused)
	expectAtBoth(t, k.AWS, pod.Namespace, "red")
	_, _ = kept.Write(request.Wire())
	_ = kept.SetReadDeadline(time.Now().Add(connectWindow))
	if reply, _ := io.ReadAll(kept); bytes.Contains(reply, []byte(request.Want)) {
		t.Error("a connection from before the policy changed still gets credentials")
	}
	if slices.ContainsFunc(proxyHooks(t, pod.Namespace), func(c *nftables.Chain) bool { return c.Type == nftables.ChainTypeNAT }) {
		t.Error("the pod still pays for NAT")
	}
}

func TestNoOutsiderIsServedThroughABridgeWithAPortThatLeadsOutOfThePod(t *testing.T) {
	t.Parallel()
	// Each returns a link of the pod and a link of the outsider, which reach each other without passing the node's fence.
	for name, leadOut := range map[string]func(k *kubeLab, pod, outsider *lab.Pod) (port, far string){
		"a second veth": func(k *kubeLab, pod, outsider *lab.Pod) (string, string) {
			k.Node.Connect("multus0", pod.Namespace, "veth1")
			addMacvlan(k.t, k.Node, "multus0", outsider, "net1")
			return "veth1", "net1"
		},
		"a macvlan": func(k *kubeLab, pod, outsider *lab.Pod) (string, string) {
			addMacvlan(k.t, k.Node, "eth0", pod, "net1")
			addMacvlan(k.t, k.Node, "eth0", outsider, "net1")
			return "net1", "net1"
		},
		"a VXLAN": func(k *kubeLab, pod, outsider *lab.Pod) (string, string) {
			for from, to := range map[*lab.Pod]*lab.Pod{pod: outsider, outsider: pod} {
				attrs := netlink.NewLinkAttrs()
				attrs.Name, attrs.Flags = "vxlan0", net.FlagUp
				k.must(from.Netlink.LinkAdd(&netlink.Vxlan{LinkAttrs: attrs, VxlanId: 7, Port: 4789, Group: to.IPv4.AsSlice()}))
			}
			return "vxlan0", "vxlan0"
		},
		"the pod's own eth0, renamed": func(k *kubeLab, pod, outsider *lab.Pod) (string, string) {
			link := pod.Link("eth0")
			k.must(pod.Netlink.LinkSetDown(link))
			k.must(pod.Netlink.LinkSetName(link, "veth1"))
			k.must(pod.Netlink.LinkSetUp(link))
			addMacvlan(k.t, k.Node, pod.HostLink, outsider, "net1")
			return "veth1", "net1"
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t).startNested()
			pod, outsider := k.StartPod(runningPod("red", "builds")), k.AddPod("outsider", lab.Unmounted())
			container := nest(t, pod.Pod)
			awaitAtBoth(t, k.AWS, container, "red")

			port, far := leadOut(k, pod.Pod, outsider)
			joinNested(pod.Pod, outsider.Namespace, far, 9, pod.Link(port).Attrs().HardwareAddr)
			k.must(pod.Netlink.LinkSetMaster(pod.Link(port), pod.Link(nestedBridge)))
			expectSays(t, outsider.Namespace, "http://"+nestedIPv4+":81", "the pod")

			expectNotServed(t, k.AWS, outsider.Namespace)
			k.proxy.Kill()
			k.startNested()
			expectAtBoth(t, k.AWS, pod.Namespace, "red")
			expectNotServed(t, k.AWS, outsider.Namespace)

			k.must(pod.Netlink.LinkSetNoMaster(pod.Link(port)))
			awaitAtBoth(t, k.AWS, container, "red")
		})
	}
}

// expectNotServed allows a connection, as long as it gets no credentials.
func expectNotServed(t *testing.T, l *lab.AWS, from *lab.Namespace) {
	t.Helper()
	for _, client := range clientsIn(t, l, from) {
		if got := client.ask(connectWindow); got == "red" {
			t.Fatalf("at %s, %s was served as the pod", client.server, from.Name)
		}
	}
}

func TestANeighbourGetsNothingFromTheListenerForNestedContainers(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).startNested()
	pod := k.StartPod(kubePod("red", "builds"))
	awaitAtBoth(t, k.AWS, nest(t, pod.Pod), "red")
	neighbour := aimAt(t, pod.Pod)
	expectAtBoth(t, k.AWS, neighbour, connectionRefused)

	// It tries every port that the proxy may have, at every address of the pod's.
	for _, address := range []string{"192.0.2.1", nestedIPv4, "[2001:db8::1]", "[" + nestedIPv6 + "]", lab.MetadataIPv4, "[" + lab.MetadataIPv6 + "]"} {
		for port := lab.ListenerPort; port < lab.ListenerPort+3; port++ {
			ctx, cancel := context.WithTimeout(t.Context(), connectWindow)
			reply, err := neighbour.Try(ctx, http.MethodGet, fmt.Sprintf("http://%s:%d%s", address, port, lab.InstanceIDPath))
			cancel()
			if err == nil && reply.Status == http.StatusOK {
				t.Errorf("the neighbour was answered at %s:%d", address, port)
			}
		}
	}
}
