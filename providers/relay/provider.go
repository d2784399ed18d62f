// Package relay is the home of a node that is in no supported cloud. It has no
// credentials, and passes on to a native metadata service only what a rule's
// relayPaths open.
package relay

import (
	"context"
	"net/http"
	"net/url"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// Cloud returns the cloud named none, for the command line.
func Cloud() providers.Cloud {
	return providers.Cloud{
		Name: providers.None,
		// Any neighbour could answer at the address, so no reply proves anything.
		Probe: func(context.Context, *url.URL) (bool, error) { return false, nil },
		New: func(cfg providers.Config) (providers.Provider, error) {
			return newProvider(cfg.Upstream, upstream.Metadata(upstream.Limits{PerSecond: 40, Burst: 20}, cfg.Observer)), nil
		},
	}
}

type provider struct {
	// upstream is nil unless the operator named one.
	upstream *url.URL
	client   *http.Client
	replies  *cache.Cache[call, *providers.Reply]
}

func newProvider(base *url.URL, client *http.Client) *provider {
	p := &provider{upstream: base, client: client}
	p.replies = cache.New(cache.Config[call, *providers.Reply]{
		Fetch:          p.fetch,
		Timeout:        5 * time.Second,
		FailureTTL:     500 * time.Millisecond,
		Size:           512,
		PerCaller:      32,
		CallerRate:     10,
		CallerBurst:    15,
		CallerInFlight: 2,
	})
	return p
}

func (p *provider) Close() {
	p.replies.Close()
	p.client.CloseIdleConnections()
}

func (p *provider) Discover(context.Context) (providers.Node, error) {
	return providers.Node{Cloud: providers.None}, nil
}

func (p *provider) Retain([]*providers.Access) {}

func (p *provider) Credentials(*providers.Access) []providers.CredentialStatus { return nil }

func (p *provider) Forget(string) int { return 0 }

func (p *provider) Snapshot() []byte { return nil }

func (p *provider) Restore([]byte) (int, error) { return 0, nil }

// Owns is never asked, since this cloud cannot be federated.
func (p *provider) Owns(*http.Request) bool { return false }

// AnswerAnonymous refuses what no caller is served, which includes every SDK's probe.
func (p *provider) AnswerAnonymous(r *http.Request, _ providers.Peer) (*providers.Reply, *providers.Refusal) {
	_, refusal := p.relayable(r)
	return nil, refusal
}

func (p *provider) Answer(r *http.Request, peer providers.Peer, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	path, refusal := p.relayable(r)
	switch {
	case refusal != nil:
		return nil, refusal
	case p.upstream == nil || !opens(access.Grant.RelayPaths, path):
		return nil, p.refuseClosed(path, access.DescribeRule())
	case providers.IsForwarded(r, peer) || r.Header["Forwarded"] != nil || r.Header["X-Forwarded-Host"] != nil:
		// Oracle's service would refuse each of these, but never sees them.
		return nil, providers.Refuse(providers.ReasonBadRequest, http.StatusForbidden,
			"the request has Forwarded, X-Forwarded-Host, or an X-Forwarded-For that names another address").
			WithFix("send the request from the pod itself, not through a reverse proxy")
	}
	wanted, refusal := callFor(r, path)
	if refusal != nil {
		return nil, refusal
	}
	reply, err := p.replies.Get(r.Context(), wanted, &access.Caller)
	if err != nil {
		return nil, upstream.Failure(err, providers.ReasonUpstreamUnavailable, path)
	}
	return reply, nil
}
