package lab

import (
	"encoding/binary"
	"errors"
	"math"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const ciliumHost = "cilium_host"

// Cilium routes pods as Cilium does with its chart's defaults: the node has one
// route for all of them, to cilium_host, while their packets arrive on their own links.
// A tc filter stands in for the program that delivers by address.
type Cilium struct {
	t        testing.TB
	lab      *Lab
	priority uint16
}

// AddCilium makes cilium_host, and routes the routed pods' networks to it.
func (l *Lab) AddCilium(t testing.TB) *Cilium {
	l.t.Helper()
	l.Node.Connect(ciliumHost, l.Node, "cilium_net")
	l.Node.AddRoute(ciliumHost, "10.1.0.0/16", "")
	if HasIPv6() {
		l.Node.AddRoute(ciliumHost, "fd00:10:1::/64", "")
	}
	c := &Cilium{t: t, lab: l, priority: math.MaxUint16}
	NeedsTC(t, l.Node.Netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: l.Node.Link(ciliumHost).Attrs().Index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0),
	}}))
	return c
}

// Adopt takes away a routed pod's own routes, and delivers to it from cilium_host.
func (c *Cilium) Adopt(p *Pod) {
	node := c.lab.Node
	node.t.Helper()
	for _, addr := range p.Addresses() {
		p.unroute(addr)
		node.AddNeighbour(ciliumHost, addr.String(), p.Link("eth0").Attrs().HardwareAddr)
		protocol, offset := uint16(unix.ETH_P_IP), 16 // of the destination
		if addr.Is6() {
			protocol, offset = unix.ETH_P_IPV6, 24
		}
		match := &netlink.TcU32Sel{Flags: netlink.TC_U32_TERMINAL}
		for i := 0; i < addr.BitLen()/8; i += 4 {
			match.Keys = append(match.Keys, netlink.TcU32Key{Off: int32(offset + i), Mask: math.MaxUint32, Val: binary.BigEndian.Uint32(addr.AsSlice()[i:])})
		}
		c.priority-- // filters of different protocols cannot share one
		NeedsTC(c.t, node.Netlink.FilterAdd(&netlink.U32{
			FilterAttrs: netlink.FilterAttrs{
				LinkIndex: node.Link(ciliumHost).Attrs().Index, Parent: netlink.HANDLE_MIN_EGRESS, Priority: c.priority, Protocol: protocol,
			},
			Sel: match, Actions: []netlink.Action{netlink.NewMirredAction(node.Link(p.HostLink).Attrs().Index)},
		}))
	}
}

// NeedsTC takes the outcome of adding a qdisc or a filter, and skips the test if the kernel lacks it.
func NeedsTC(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		SkipOutsideCI(t, "the kernel lacks sch_ingress, cls_u32 or act_mirred")
	}
	must(t, err, "set up tc")
}

// Addresses returns those that the pod has, IPv4 first.
func (p *Pod) Addresses() (addrs []netip.Addr) {
	for _, addr := range []netip.Addr{p.IPv4, p.IPv6} {
		if addr.IsValid() {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// unroute takes a routed pod's address out of the node's main table.
func (p *Pod) unroute(addr netip.Addr) {
	p.t.Helper()
	must(p.t, p.lab.Node.Netlink.RouteDel(p.hostRoute(addr, unix.RT_TABLE_MAIN)), "remove the route to "+p.Name)
}

func (p *Pod) hostRoute(addr netip.Addr, table int) *netlink.Route {
	return &netlink.Route{
		Table: table, Dst: netlink.NewIPNet(addr.AsSlice()), LinkIndex: p.lab.Node.Link(p.HostLink).Attrs().Index, Scope: netlink.SCOPE_LINK,
	}
}
