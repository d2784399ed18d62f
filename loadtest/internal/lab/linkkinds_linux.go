package lab

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// AddMacvlanPod puts a pod directly on the node's uplink, past all of its routing.
func (l *Lab) AddMacvlanPod(name string, options ...PodOption) (*Pod, error) {
	return l.addUplinkPod(name, &netlink.Macvlan{Mode: netlink.MACVLAN_MODE_BRIDGE}, options)
}

// AddIPvlanPod is [Lab.AddMacvlanPod] for a pod that shares the uplink's hardware address.
func (l *Lab) AddIPvlanPod(name string, options ...PodOption) (*Pod, error) {
	return l.addUplinkPod(name, &netlink.IPVlan{Mode: netlink.IPVLAN_MODE_L2}, options)
}

// addUplinkPod fails only if the kernel lacks that kind of link. Addresses count
// up from 10.0.0.102 and fd00:10::102.
func (l *Lab) addUplinkPod(name string, link netlink.Link, options []PodOption) (*Pod, error) {
	l.t.Helper()
	spec := l.specify(options)
	number := spec.addresses[0].As4()[3]
	pod := l.newPod(name, spec)
	pod.IPv4, pod.IPv6 = netip.AddrFrom4([4]byte{10, 0, 0, 100 + number}), netip.AddrFrom16([16]byte{0xfd, 0, 0, 0x10, 14: 1, 15: number})
	attrs := link.Attrs()
	*attrs = netlink.NewLinkAttrs()
	attrs.Name, attrs.ParentIndex, attrs.Namespace = "net0", l.Node.Link("eth0").Attrs().Index, netlink.NsFd(pod.FD())
	if err := l.addPodLink(link, pod); err != nil {
		return nil, err
	}
	pod.AddAddress("eth0", pod.IPv4.String()+"/24")
	pod.AddAddress("eth0", pod.IPv6.String()+"/64")
	for everywhere, gateway := range map[string]string{"0.0.0.0/0": GatewayIPv4, "::/0": GatewayIPv6} {
		pod.AddRoute("eth0", everywhere, gateway)
		pod.AddNeighbour("eth0", gateway, l.Cloud.Link("vpc0").Attrs().HardwareAddr)
	}
	pod.awaitEntry()
	return pod, nil
}

// AddNetkitPod attaches a dual-stack routed pod by a netkit pair, as Cilium can.
// It fails only if the kernel has no netkit.
func (l *Lab) AddNetkitPod(name string, options ...PodOption) (*Pod, error) {
	l.t.Helper()
	spec := l.specify(append([]PodOption{DualStack()}, options...))
	pod := l.newPod(name, spec)
	pod.IPv4, pod.IPv6, pod.HostLink = spec.addresses[0], spec.addresses[1], spec.hostLink
	link := &netlink.Netkit{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.NETKIT_MODE_L3}
	link.Name = pod.HostLink
	link.SetPeerAttrs(&netlink.LinkAttrs{Name: "net0", Namespace: netlink.NsFd(pod.FD())})
	if err := l.addPodLink(link, pod); err != nil {
		return nil, err
	}
	must(l.t, l.Node.Netlink.LinkSetUp(l.Node.Link(pod.HostLink)), "bring up "+pod.HostLink)
	pod.awaitCarrier("eth0")
	for everywhere, addr := range map[string]netip.Addr{"0.0.0.0/0": pod.IPv4, "::/0": pod.IPv6} {
		pod.AddAddress("eth0", HostPrefix(addr))
		pod.AddRoute("eth0", everywhere, "")
		l.Node.AddRoute(pod.HostLink, HostPrefix(addr), "")
	}
	pod.awaitEntry()
	return pod, nil
}

func (l *Lab) addPodLink(link netlink.Link, pod *Pod) error {
	l.t.Helper()
	err := l.Node.Netlink.LinkAdd(link)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return errors.New("the kernel has no " + link.Type())
	}
	must(l.t, err, "attach "+pod.Name)
	// Some kernels want a new link's name to be free on the node too.
	must(l.t, pod.Netlink.LinkSetName(pod.Link("net0"), "eth0"), "name eth0")
	must(l.t, pod.Netlink.LinkSetUp(pod.Link("eth0")), "bring up eth0")
	return nil
}
