package scenarios

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// podNetwork prepares a node as a network plugin's source does, and returns the way to
// add its nth pod. No vendor's own plugin runs here.
type podNetwork func(k *kubeLab) (add func(name string, n int) *lab.Pod)

// wiredBy is a network of dual-stack pods. wire, if set, changes each.
func wiredBy(wire func(*lab.Pod, int), options ...lab.PodOption) podNetwork {
	return func(k *kubeLab) func(string, int) *lab.Pod {
		k.Node.Sysctl("net/ipv4/conf/all/rp_filter", "1")
		return func(name string, n int) *lab.Pod {
			pod := k.AddPod(name, append([]lab.PodOption{lab.DualStack()}, options...)...)
			if wire != nil {
				wire(pod, n)
			}
			return pod
		}
	}
}

// onNode is a network on a node that prepare has changed.
func onNode(prepare func(*kubeLab), network podNetwork) podNetwork {
	return func(k *kubeLab) func(string, int) *lab.Pod {
		prepare(k)
		return network(k)
	}
}

// ofLinkKind skips the test if the kernel lacks the kind of link. The emulated machines have them all.
func ofLinkKind(add func(*lab.Lab, string, ...lab.PodOption) (*lab.Pod, error)) podNetwork {
	return func(k *kubeLab) func(string, int) *lab.Pod {
		return func(name string, _ int) *lab.Pod {
			pod, err := add(k.Lab, name)
			if err != nil {
				k.t.Skip(err)
			}
			return pod
		}
	}
}

func ciliumNetwork(k *kubeLab) func(string, int) *lab.Pod {
	cilium := k.AddCilium(k.t)
	return wiredBy(func(pod *lab.Pod, _ int) { cilium.Adopt(pod) })(k)
}

func ciliumNetworkInEBPF(k *kubeLab) func(string, int) *lab.Pod {
	lab.NeedsEBPF(k.t)
	add, routing := ciliumNetwork(k), k.RouteInEBPF()
	return func(name string, n int) *lab.Pod {
		pod := add(name, n)
		routing.Add(pod)
		return pod
	}
}

// vpcIPv6Network gives each IPv6 pod a second link for IPv4, whose address is in no record.
func vpcIPv6Network(k *kubeLab) func(string, int) *lab.Pod {
	return func(name string, n int) *lab.Pod {
		pod := k.AddPod(name, lab.At(netip.MustParseAddr(fmt.Sprint("fd00:10:1::", n))))
		egress, address := fmt.Sprint("egress", n), fmt.Sprint("169.254.172.", n+1)
		k.Node.Connect(egress, pod.Namespace, "v4if0")
		k.Node.AddAddress(egress, "169.254.172.1/32")
		k.Node.AddRoute(egress, address+"/32", "")
		pod.AddAddress("v4if0", address+"/22")
		pod.AddRoute("v4if0", "0.0.0.0/0", "169.254.172.1")
		return pod
	}
}

// dropAllFromPods is a node's firewall, or a NetworkPolicy, that lets no pod send anything.
func dropAllFromPods(k *kubeLab) {
	k.Node.AddChain(nftables.Chain{
		Name: "pods", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityFirst,
	}, []expr.Any{
		&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("veth")}, &expr.Verdict{Kind: expr.VerdictDrop},
	})
	control := k.AddPod("control", lab.Unmounted())
	roleClient{t: k.t, from: control.Namespace, server: netip.MustParseAddr(lab.GatewayIPv4)}.expectNoConnection(80)
}

func podNetworks() map[string]podNetwork {
	routed, bridged := wiredBy(nil), wiredBy(nil, lab.Bridged())
	naming := func(source apiserver.NetnsSource) func(*kubeLab) { return func(k *kubeLab) { k.NetnsSource = source } }
	return map[string]podNetwork{
		"Calico":                                  routed,
		"Azure CNI, which names no sandbox":       onNode(naming(apiserver.FromLoopback), routed),
		"a runtime that names no namespace":       onNode(naming(apiserver.FromResult), routed),
		"a bridge with bridge-netfilter":          onNode(func(k *kubeLab) { setBridgeNetfilter(k.Node, "1") }, bridged),
		"a bridge without bridge-netfilter":       onNode(func(k *kubeLab) { setBridgeNetfilter(k.Node, "0") }, bridged),
		"Cilium with its chart's defaults":        ciliumNetwork,
		"Cilium with endpoint routes":             onNode(func(k *kubeLab) { k.AddCilium(k.t) }, routed),
		"Cilium with eBPF routing":                ciliumNetworkInEBPF,
		"the VPC CNI on secondary interfaces":     wiredBy((*lab.Pod).LeaveByInterface),
		"the VPC CNI with strict security groups": wiredBy((*lab.Pod).IsolateOnBranch),
		"the VPC CNI with IPv6":                   vpcIPv6Network,
		"macvlan":                                 ofLinkKind((*lab.Lab).AddMacvlanPod),
		"ipvlan":                                  ofLinkKind((*lab.Lab).AddIPvlanPod),
		"netkit":                                  ofLinkKind((*lab.Lab).AddNetkitPod),
		"pods in user namespaces":                 wiredBy(nil, lab.InUserNamespace()),
		"a node that drops all that pods send":    onNode(dropAllFromPods, routed),
	}
}

func TestOnEachNetworkTwoPodsGetTheirOwnRolesAndAForgerNeither(t *testing.T) {
	t.Parallel()
	for name, network := range podNetworks() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			networkNeedsIPv6(t)
			k := newKubeLab(t)
			add := network(k)
			start := func(namespace string, n int) *lab.Pod {
				pod := add(namespace, n)
				return k.Adopt(k.PutPod(runningPod(namespace, "api")), pod).Pod
			}
			red := start("red", 1)
			k.start()
			blue, forger := start("blue", 2), start("default", 3)

			for _, addr := range append(red.Addresses(), blue.Addresses()...) {
				forger.AddAddress("lo", lab.HostPrefix(addr))
				clientAt(t, k.AWS, forger.Namespace, addr).expect("default")
			}
			expectAtBoth(t, k.AWS, red.Namespace, "red")
			expectAtBoth(t, k.AWS, blue.Namespace, "blue")
			expectOnlyTheNodeCalled(t, &k.IMDS.Service)
		})
	}
}

// addMacvlan gives a pod one more link, as Multus does.
func addMacvlan(t *testing.T, node *lab.Namespace, parent string, pod *lab.Pod, name string) {
	t.Helper()
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Flags, attrs.ParentIndex, attrs.Namespace = name, net.FlagUp, node.Link(parent).Attrs().Index, netlink.NsFd(pod.FD())
	networkMust(t, node.Netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE}))
}

func TestWithMultusAPodThatAsksForItsNeighboursAddressNeitherDisplacesItNorIsServedAsIt(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	victim, err := k.AddMacvlanPod("victim")
	k.must(err)
	k.Adopt(k.PutPod(kubePod("red", "victim")), victim)

	// Its own record has the address too, as when an annotation replaces the default network.
	thief := k.AddPod("thief")
	addMacvlan(t, k.Node, "eth0", thief, "net1")
	thief.AddAddress("net1", victim.IPv4.String()+"/24")
	k.WriteRecord(apiserver.Sandbox{Pod: k.PutPod(kubePod("blue", "thief")), Netns: thief.NetnsPath, Addrs: victim.Addresses()})

	clientAt(t, k.AWS, thief.Namespace, victim.IPv4).expect("blue")
	expectAtBoth(t, k.AWS, victim.Namespace, "red")
}

// Kata's tc filters pass every frame between the pod's link and its virtual machine's tap.
// Here a veth stands in for the tap, and a namespace for the machine.
func TestAVirtualMachineThatIsWiredAsKataWiresItGetsNothing(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	pod := k.StartPod(apiserver.Pod{Namespace: "red", Name: "sandboxed", RuntimeClass: "kata"}, lab.Bridged())
	machine := lab.NewNamespace(t, "the virtual machine")
	pod.Connect("tap0_kata", machine, "eth0")
	k.must(machine.Netlink.LinkSetHardwareAddr(machine.Link("eth0"), pod.Link("eth0").Attrs().HardwareAddr))
	machine.AddAddress("eth0", pod.IPv4.String()+"/16")
	machine.AddRoute("eth0", "0.0.0.0/0", lab.BridgeIPv4)
	for from, to := range map[string]string{"eth0": "tap0_kata", "tap0_kata": "eth0"} {
		index := pod.Link(from).Attrs().Index
		lab.NeedsTC(t, pod.Netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_INGRESS}}))
		lab.NeedsTC(t, pod.Netlink.FilterAdd(&netlink.U32{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.MakeHandle(0xffff, 0), Protocol: unix.ETH_P_ALL},
			Actions:     []netlink.Action{netlink.NewMirredAction(pod.Link(to).Attrs().Index)},
		}))
	}

	k.Cloud.Serve(lab.MetadataIPv4+":81", networkEchoPeer)
	expectSays(t, machine, "http://"+lab.MetadataIPv4+":81", pod.IPv4.String())
	clientsIn(t, k.AWS, machine)[0].expectNoConnection(80, lab.ListenerPort)
}
