package doctor

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/imds-proxy/imds-proxy/proxy/fence"
)

// node holds the facts that several checks need. Each function field looks its fact up
// when it is first called, and remembers the answer for the rest of the run.
type node struct {
	Config
	ctx context.Context

	fence    func() (*fence.Report, error)
	firewall func() (firewall, error)
	cloud    func() (cloud, error)
	cluster  func() (cluster, error)
}

func newNode(ctx context.Context, cfg Config, legacyLimit uint32) *node {
	n := &node{Config: cfg, ctx: ctx}
	n.fence = sync.OnceValues(fence.Inspect)
	n.firewall = sync.OnceValues(func() (firewall, error) { return readFirewall(legacyLimit) })
	n.cloud = sync.OnceValues(n.findCloud)
	n.cluster = sync.OnceValues(n.askCluster)
	return n
}

// inParallel checks all items at once, so that one slow item does not use up the time of the others.
func inParallel[T any](items []T, check func(T) finding) []finding {
	findings := make([]finding, len(items))
	var checks sync.WaitGroup
	for i, item := range items {
		checks.Go(func() { findings[i] = check(item) })
	}
	checks.Wait()
	return findings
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

// linkNamed returns nil if the node has no such link.
func linkNamed(name string) netlink.Link {
	link, _ := netlink.LinkByName(name)
	return link
}
