package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// LeaveByInterface routes all that a routed pod sends out of a new interface of the
// node, as the AWS VPC CNI does for a secondary interface, and for a pod's own
// security group in standard mode. The number, from 1, tells interfaces apart.
func (p *Pod) LeaveByInterface(number int) {
	p.t.Helper()
	table := p.addInterface(fmt.Sprint("eth", number), number)
	for _, addr := range p.Addresses() {
		p.addRule(addr, 512, unix.RT_TABLE_MAIN, func(r *netlink.Rule) { r.Dst = netlink.NewIPNet(addr.AsSlice()) })
		p.addRule(addr, 1536, table, func(r *netlink.Rule) { r.Src = netlink.NewIPNet(addr.AsSlice()) })
	}
}

// IsolateOnBranch routes a routed pod as the VPC CNI does for its own security group
// in strict mode. Only what arrives on its two links uses its routes, and does so even
// ahead of the node's own addresses.
func (p *Pod) IsolateOnBranch(vlan int) {
	p.t.Helper()
	node, branch := p.lab.Node, fmt.Sprint("vlan.eth.", vlan)
	table := p.addInterface(branch, vlan)
	for _, addr := range p.Addresses() {
		p.addRule(addr, 20, unix.RT_TABLE_LOCAL, func(*netlink.Rule) {})
		first := newRule(addr, 0, unix.RT_TABLE_LOCAL)
		if err := node.Netlink.RuleDel(first); !errors.Is(err, unix.ENOENT) {
			must(p.t, err, "move the rule for the node's own addresses")
		}
		p.unroute(addr)
		must(p.t, node.Netlink.RouteAdd(p.hostRoute(addr, table)), "route to "+p.Name)
		for _, link := range []string{branch, p.HostLink} {
			p.addRule(addr, 10, table, func(r *netlink.Rule) { r.IifName = link })
		}
	}
}

// addInterface joins the node to the cloud once more, for this pod's addresses, and
// returns a new routing table that sends everything that way.
func (p *Pod) addInterface(name string, number int) (table int) {
	p.t.Helper()
	node, cloud, far := p.lab.Node, p.lab.Cloud, fmt.Sprint("vpc", number)
	node.Connect(name, cloud, far)
	table = 100 + number
	for _, addr := range p.Addresses() {
		gateway := GatewayIPv4
		if addr.Is6() {
			gateway = "fe80::1"
		}
		node.AddNeighbour(name, gateway, cloud.Link(far).Attrs().HardwareAddr)
		must(p.t, node.Netlink.RouteAdd(&netlink.Route{
			Table: table, LinkIndex: node.Link(name).Attrs().Index, Gw: net.ParseIP(gateway), Flags: int(netlink.FLAG_ONLINK),
		}), "route through "+name)
		cloud.AddRoute(far, HostPrefix(addr), "")
		cloud.AddNeighbour(far, addr.String(), node.Link(name).Attrs().HardwareAddr)
	}
	return table
}

func newRule(like netip.Addr, priority, table int) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.Priority, r.Table = netlink.FAMILY_V6, priority, table
	if like.Is4() {
		r.Family = netlink.FAMILY_V4
	}
	return r
}

func (p *Pod) addRule(like netip.Addr, priority, table int, narrow func(*netlink.Rule)) {
	p.t.Helper()
	r := newRule(like, priority, table)
	narrow(r)
	if err := p.lab.Node.Netlink.RuleAdd(r); !errors.Is(err, unix.EEXIST) {
		must(p.t, err, "add a routing rule")
	}
}
