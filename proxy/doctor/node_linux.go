package doctor

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/internal/ruleset"
)

// node is one run of the checks. Its functions give the facts that several of
// them need, each learnt once and only if asked for.
type node struct {
	Config
	ctx context.Context

	fence     func() (*fence.Report, error)
	firewall  func() (firewall, error)
	network   func() (network, error)
	dataPlane func() (dataPlane, error)
	kubeProxy func() kubeProxy
	cloud     func() (cloud, error)
	issuers   func() []issuer
	cluster   func() (cluster, error)
}

func newNode(ctx context.Context, cfg Config, legacyLimit uint32) *node {
	n := &node{Config: cfg, ctx: ctx}
	n.fence = sync.OnceValues(fence.Inspect)
	n.firewall = sync.OnceValues(func() (firewall, error) { return readFirewall(legacyLimit) })
	n.network = sync.OnceValues(readNetwork)
	n.dataPlane = sync.OnceValues(n.findDataPlane)
	n.kubeProxy = sync.OnceValue(n.findKubeProxy)
	n.cloud = sync.OnceValues(n.findCloud)
	n.issuers = sync.OnceValue(n.callIssuers)
	n.cluster = sync.OnceValues(n.askCluster)
	return n
}

// closed reports whether pods are kept from the real metadata service.
func (n *node) closed() bool {
	ours, err := n.fence()
	return err == nil && (ours.Installed || len(guardFaults(ours)) == 0) || !n.Intercept && n.Proxy != nil
}

// firewall is everybody else's rules.
type firewall struct {
	tables []*ruleset.Table
	// unread names tables that could not be read.
	unread []string
}

func readFirewall(legacyLimit uint32) (firewall, error) {
	tables, unread, err := ruleset.Tables(legacyLimit)
	if err != nil {
		return firewall{}, fmt.Errorf("%w; run as root with CAP_NET_ADMIN", err)
	}
	return firewall{slices.DeleteFunc(tables, func(t *ruleset.Table) bool { return t.Name == fence.TableName }), unread}, nil
}

// clean is the finding of a search that found nothing, in what it could read.
func (f firewall) clean(summary string) finding {
	if len(f.unread) > 0 {
		return found(NotChecked, "some rules could not be read; in the rest, %s", summary).because(f.unread...)
	}
	return found(OK, "%s", summary)
}

// hasRule reports whether a chain of a table of that name has a rule that passes the test.
func (f firewall) hasRule(table, chain string, test func(ruleset.Rule) bool) (in []*ruleset.Table) {
	for _, t := range f.tables {
		has := false
		if t.Name == table && t.Rules(chain, func(r ruleset.Rule) { has = has || test(r) }) == nil && has {
			in = append(in, t)
		}
	}
	return in
}

func (n *node) dial(address string) (net.Conn, error) {
	return (&net.Dialer{Timeout: patience}).DialContext(n.ctx, "tcp", address)
}

// dated is an HTTP reply, with how far our clock is ahead of the server's.
type dated struct {
	url    string
	status int
	body   []byte
	// skew is nil if the reply had no date.
	skew *time.Duration
}

// get follows no redirect. Only what leaves the cloud's network may use HTTPS_PROXY.
func (n *node) get(url string, useProxy bool) (dated, error) {
	transport := &http.Transport{DisableKeepAlives: true}
	if useProxy {
		transport.Proxy = http.ProxyFromEnvironment
	}
	ctx, cancel := context.WithTimeout(n.ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return dated{url: url}, err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return dated{url: url}, err
	}
	defer response.Body.Close()
	reply := dated{url: url, status: response.StatusCode}
	if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
		reply.skew = new(time.Since(date))
	}
	reply.body, _ = io.ReadAll(io.LimitReader(response.Body, 64<<10)) // the status alone is an answer
	return reply, nil
}
