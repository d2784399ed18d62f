package podnet

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	routeTable = 8169
	// rulePriority is just ahead of the main table's. When a pod adds a rule without a priority,
	// the kernel numbers it below the lowest so far. A low priority here would leave no room.
	rulePriority = 32000
)

// rule returns the routing rule. It matches only TCP port 80, since on some clouds the address also
// serves DNS.
func (f family) rule() *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family, rule.Priority, rule.Table = int(f.protocol), rulePriority, routeTable
	rule.IifName, rule.Dst = "lo", netlink.NewIPNet(f.addr.AsSlice())
	rule.IPProto, rule.Dport = unix.IPPROTO_TCP, netlink.NewRulePortRange(providers.MetadataPort, providers.MetadataPort)
	return rule
}

// route returns the route that keeps a request on the pod's loopback, without giving the pod the
// address.
func (f family) route() *netlink.Route {
	return &netlink.Route{
		LinkIndex: loopbackIndex, Table: routeTable, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST,
		Dst: netlink.NewIPNet(f.addr.AsSlice()), Src: f.loopback.AsSlice(),
	}
}

// addRoutes adds the routes and routing rules, and reports whether any was missing for IPv4. The
// IPv6 routes vanish whenever a runtime turns IPv6 off, so adding them does not count as a repair.
func addRoutes(in []family) (missing bool, _ error) {
	// The runtime brings lo up too, but perhaps later, and the route needs its address.
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}); err != nil {
		return false, fmt.Errorf("bring up lo: %w", err)
	}
	for _, f := range in {
		for _, err := range []error{netlink.RouteAdd(f.route()), netlink.RuleAdd(f.rule())} {
			switch {
			case err == nil:
				missing = missing || f.addr.Is4()
			case errors.Is(err, unix.EEXIST):
			case f.addr.Is6() && ipv6IsOff(err):
			default:
				return missing, fmt.Errorf("route %s to lo: %w", f.addr, err)
			}
		}
	}
	return missing, nil
}

// ipv6IsOff recognises the errors of disable_ipv6, and of a kernel without IPv6.
func ipv6IsOff(err error) bool {
	return errors.Is(err, unix.EACCES) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP)
}

// readRouteEvents empties the queue of changes to links, addresses and routes, and
// notes the namespace's first address. The queue is in order, so it shows that address
// even if the container has replaced it since. It runs inside the namespace.
func (s *sockets) readRouteEvents() error {
	note := func(message []byte) {
		if s.firstAddr.IsValid() {
			return
		}
		header := nl.DeserializeIfAddrmsg(message)
		attributes, _ := nl.ParseRouteAttrAsMap(message[header.Len():]) // the kernel wrote them
		// Where there is no IFA_LOCAL, IFA_ADDRESS is the link's own address and not its peer's.
		value, ok := attributes[unix.IFA_LOCAL]
		if !ok {
			value = attributes[unix.IFA_ADDRESS]
		}
		if addr, _ := netip.AddrFromSlice(value.Value); header.Index != loopbackIndex && header.Scope == unix.RT_SCOPE_UNIVERSE {
			s.firstAddr, s.firstLink = addr, int(header.Index)
		}
	}
	if s.routeEvents == 0 {
		events, err := subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
			unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE)
		if err != nil {
			return err
		}
		list := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
		list.AddData(nl.NewIfAddrmsg(unix.AF_UNSPEC))
		present, err := list.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR)
		// An interrupted listing is no error, because the change that interrupted it is in the queue.
		if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
			_ = unix.Close(events)
			return fmt.Errorf("list the namespace's addresses: %w", err)
		}
		for _, message := range present {
			note(message)
		}
		s.routeEvents = events
	}
	readEvents(s.routeEvents, func(m syscall.NetlinkMessage) {
		if m.Header.Type == unix.RTM_NEWADDR {
			note(m.Data)
		}
	})
	return nil
}
