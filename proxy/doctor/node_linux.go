package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
)

// node holds the facts that several checks need. Each function field looks its fact up
// when it is first called, and remembers the answer for the rest of the run.
type node struct {
	Config
	ctx context.Context

	fence              func() (*fence.Report, error)
	firewall           func() (firewall, error)
	network            func() (network, error)
	cloud              func() (cloud, error)
	credentialServices func() []credentialService
	cluster            func() (cluster, error)
}

func newNode(ctx context.Context, cfg Config, legacyLimit uint32) *node {
	n := &node{Config: cfg, ctx: ctx}
	n.fence = sync.OnceValues(fence.Inspect)
	n.firewall = sync.OnceValues(func() (firewall, error) { return readFirewall(legacyLimit) })
	n.network = sync.OnceValues(readNetwork)
	n.cloud = sync.OnceValues(n.findCloud)
	n.credentialServices = sync.OnceValue(n.callCredentialServices)
	n.cluster = sync.OnceValues(n.askCluster)
	return n
}

func (n *node) dial(address string) (net.Conn, error) {
	return (&net.Dialer{Timeout: callTimeout}).DialContext(n.ctx, "tcp", address)
}

// httpReply is what a server answered.
type httpReply struct {
	url    string
	status int
	body   []byte
	// skew is how far the node's clock is ahead of the server's. It is nil if the reply had no date.
	skew *time.Duration
}

// get follows no redirect. useProxy honours HTTPS_PROXY, and is only for requests that leave the cloud's network.
func (n *node) get(url string, useProxy bool) (httpReply, error) {
	transport := &http.Transport{DisableKeepAlives: true}
	if useProxy {
		transport.Proxy = http.ProxyFromEnvironment
	}
	ctx, cancel := context.WithTimeout(n.ctx, callTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return httpReply{url: url}, err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return httpReply{url: url}, err
	}
	defer response.Body.Close()
	reply := httpReply{url: url, status: response.StatusCode}
	if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
		reply.skew = new(time.Since(date))
	}
	reply.body, _ = io.ReadAll(io.LimitReader(response.Body, 64<<10)) // the status alone is an answer
	return reply, nil
}

// network is the node's links.
type network struct {
	links map[string]netlink.Link
	// uplink is the link that leads to the metadata service. It is nil on a node with no such route.
	uplink netlink.Link
	// podLinks are the other links that may lead to pods.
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
