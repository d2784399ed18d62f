package providers

import "net/netip"

// MetadataPort is the only port of the metadata address that the proxy takes over. On some
// clouds its other ports are DNS or NTP.
const MetadataPort = 80

// MetadataAddrs returns the addresses that pods call, IPv4 first.
func MetadataAddrs() []netip.Addr {
	return []netip.Addr{netip.MustParseAddr("169.254.169.254"), netip.MustParseAddr("fd00:ec2::254")}
}

// WireServer returns the ports of Azure's host agent that hand out the node's
// secrets. Only Azure uses the address, so the ports can be closed on every cloud.
// Its other ports are DNS, DHCP and load balancer probes.
func WireServer() []netip.AddrPort {
	return []netip.AddrPort{netip.MustParseAddrPort("168.63.129.16:80"), netip.MustParseAddrPort("168.63.129.16:32526")}
}
