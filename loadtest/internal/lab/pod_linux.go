package lab

import (
	"crypto/rand"
	"fmt"
	"net/netip"
	"path/filepath"
)

// The bridge that [Bridged] pods share.
const (
	BridgeName = "cni0"
	BridgeIPv4 = "10.2.0.1"
	BridgeIPv6 = "fd00:10:2::1"
)

// Pod is a namespace behind the node. Its own end of the link is eth0.
type Pod struct {
	*Namespace
	// IPv4 and IPv6 are its addresses; one that it lacks is not valid.
	IPv4, IPv6 netip.Addr
	// HostLink is the node's end of its link.
	HostLink string
	// NetnsPath is where its namespace is mounted, or will be by [Pod.Mount].
	NetnsPath string

	lab *Lab
}

// PodOption changes a pod from the default: IPv4 only, and routed over a link
// that has no address on the node's side, as with the VPC CNI and Calico.
type PodOption func(*podSpec)

type podSpec struct {
	bridged, dualStack  bool
	unmounted, ownUsers bool
	addresses           []netip.Addr
	hostLink            string
}

// Bridged puts the pod on the node's bridge, as kubenet and Docker do.
func Bridged() PodOption { return func(s *podSpec) { s.bridged = true } }

// DualStack gives the pod an IPv6 address too.
func DualStack() PodOption { return func(s *podSpec) { s.dualStack = true } }

// At gives the pod exactly these addresses, such as those of a removed pod.
// On the bridge they must be in 10.2.0.0/16 and fd00:10:2::/64.
func At(addresses ...netip.Addr) PodOption { return func(s *podSpec) { s.addresses = addresses } }

// OnLink names the node's end of the pod's link.
func OnLink(name string) PodOption { return func(s *podSpec) { s.hostLink = name } }

// Unmounted leaves the pod's namespace out of [Lab.NetnsDir], so that no proxy
// enters it until [Pod.Mount].
func Unmounted() PodOption { return func(s *podSpec) { s.unmounted = true } }

// InUserNamespace makes a user namespace own the pod's network, as hostUsers: false does.
func InUserNamespace() PodOption { return func(s *podSpec) { s.ownUsers = true } }

// AddPod attaches a pod to the node. Addresses count up from 10.1.0.2 and
// fd00:10:1::2, or on the bridge from 10.2.0.2 and fd00:10:2::2.
//
// A runtime takes a while to start a pod's first container, and the lab does not.
// So while a proxy is serving, AddPod returns only once it has entered the pod.
func (l *Lab) AddPod(name string, options ...PodOption) *Pod {
	l.t.Helper()
	spec := l.specify(options)
	pod := l.newPod(name, spec)
	pod.HostLink = spec.hostLink
	l.Node.Connect(pod.HostLink, pod.Namespace, "eth0")
	if spec.bridged {
		l.bridge.Do(l.addBridge)
		must(l.t, l.Node.Netlink.LinkSetMaster(l.Node.Link(pod.HostLink), l.Node.Link(BridgeName)), "join the bridge")
		l.Node.awaitCarrier(BridgeName)
	}
	for _, addr := range spec.addresses {
		if addr.Is4() {
			pod.IPv4 = addr
		} else {
			pod.IPv6 = addr
		}
		if spec.bridged {
			pod.addBridged(addr)
		} else {
			pod.addRouted(addr)
		}
	}
	pod.awaitEntry()
	return pod
}

// AddUnwiredPod makes a pod that has only loopback, as "docker run --network none" does.
func (l *Lab) AddUnwiredPod(name string, options ...PodOption) *Pod {
	l.t.Helper()
	pod := l.newPod(name, l.specify(options))
	pod.awaitEntry()
	return pod
}

// newPod mounts the namespace before it has any link, as runtimes do.
func (l *Lab) newPod(name string, spec podSpec) *Pod {
	l.t.Helper()
	unshare := unshareNetwork
	if spec.ownUsers {
		unshare = unshareUsersAndNetwork
	}
	pod := &Pod{Namespace: newNamespace(l.t, name, unshare), NetnsPath: filepath.Join(l.NetnsDir, "cni-"+rand.Text()), lab: l}
	if !spec.unmounted {
		pod.MountAt(pod.NetnsPath)
	}
	return pod
}

func (l *Lab) specify(options []PodOption) podSpec {
	l.mu.Lock()
	l.pods++
	number := l.pods + 1
	l.mu.Unlock()

	spec := podSpec{hostLink: fmt.Sprintf("veth%d", number)}
	for _, option := range options {
		option(&spec)
	}
	if spec.addresses != nil {
		return spec
	}
	network := byte(1)
	if spec.bridged {
		network = 2
	}
	spec.addresses = []netip.Addr{netip.AddrFrom4([4]byte{10, network, byte(number >> 8), byte(number)})}
	if spec.dualStack {
		spec.addresses = append(spec.addresses, netip.MustParseAddr(fmt.Sprintf("fd00:10:%d::%x", network, number)))
	}
	return spec
}

func (l *Lab) addBridge() {
	l.Node.AddBridge(BridgeName)
	l.Node.AddAddress(BridgeName, BridgeIPv4+"/16")
	if HasIPv6() {
		l.Node.AddAddress(BridgeName, BridgeIPv6+"/64")
	}
}

func (p *Pod) addRouted(addr netip.Addr) {
	p.t.Helper()
	gateway, everywhere := "169.254.1.1", "0.0.0.0/0"
	if addr.Is6() {
		gateway, everywhere = "fe80::1", "::/0"
	}
	node := p.lab.Node
	p.AddAddress("eth0", HostPrefix(addr))
	p.AddRoute("eth0", HostPrefix(netip.MustParseAddr(gateway)), "")
	p.AddRoute("eth0", everywhere, gateway)
	p.AddNeighbour("eth0", gateway, node.Link(p.HostLink).Attrs().HardwareAddr)
	node.AddRoute(p.HostLink, HostPrefix(addr), "")
	node.AddNeighbour(p.HostLink, addr.String(), p.Link("eth0").Attrs().HardwareAddr)
}

func (p *Pod) addBridged(addr netip.Addr) {
	p.t.Helper()
	length, gateway, everywhere := "/16", BridgeIPv4, "0.0.0.0/0"
	if addr.Is6() {
		length, gateway, everywhere = "/64", BridgeIPv6, "::/0"
	}
	p.AddAddress("eth0", addr.String()+length)
	p.AddRoute("eth0", everywhere, gateway)
	// A CNI plugin announces the address; here the node forgets its last holder.
	neighbours, _ := p.lab.Node.Netlink.NeighList(p.lab.Node.Link(BridgeName).Attrs().Index, 0)
	for _, neighbour := range neighbours {
		if neighbour.IP.Equal(addr.AsSlice()) {
			_ = p.lab.Node.Netlink.NeighDel(&neighbour)
		}
	}
}

// Remove detaches and unmounts the pod. Its addresses and its link's name are free at once.
func (p *Pod) Remove() {
	p.t.Helper()
	if p.HostLink != "" {
		must(p.t, p.lab.Node.Netlink.LinkDel(p.lab.Node.Link(p.HostLink)), "remove "+p.Name)
	}
	p.Abandon()
}
