package doctor

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/imds-proxy/imds-proxy/providers"
)

// network is the node's links.
type network struct {
	links map[string]netlink.Link
	// uplink is the way to the metadata service. It is nil on a node with no such route.
	uplink netlink.Link
	// podLinks are the other links that may be pods'.
	podLinks []netlink.Link
}

func (n network) has(link string) bool { return n.links[link] != nil }

func readNetwork() (network, error) {
	// A dump is interrupted when a pod comes or goes, and is good enough all the same.
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return network{}, fmt.Errorf("list the node's links: %w", err)
	}
	routes, _ := netlink.RouteGet(providers.MetadataAddrs()[0].AsSlice())
	n := network{links: map[string]netlink.Link{}}
	for _, link := range links {
		n.links[link.Attrs().Name] = link
		switch {
		case len(routes) > 0 && routes[0].LinkIndex == link.Attrs().Index:
			n.uplink = link
		case link.Type() == "veth" || link.Type() == "netkit":
			n.podLinks = append(n.podLinks, link)
		}
	}
	return n, nil
}

// subnets returns the networks of a link's addresses, and none if there is no such link.
func (n network) subnets(link string) (subnets []netip.Prefix) {
	if !n.has(link) {
		return nil
	}
	addrs, _ := netlink.AddrList(n.links[link], netlink.FAMILY_ALL) // the link may have gone
	for _, addr := range addrs {
		if !addr.IP.IsLinkLocalUnicast() {
			subnets = append(subnets, prefixesIn(addr.IPNet.String())...)
		}
	}
	return subnets
}
