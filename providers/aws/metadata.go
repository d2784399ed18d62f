package aws

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/share"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	// requestTimeout is how long a request waits for the upstream. botocore, Java and
	// JavaScript give up after a second and take a 503 as final, so the 503 comes late.
	requestTimeout = 900 * time.Millisecond
	// absentTTL is how long a static path's 404 is cached.
	absentTTL = time.Minute
)

var metadataCache = cache.Config{
	Wait:       requestTimeout,
	FailureTTL: 500 * time.Millisecond,
	PerCaller:  512, // over the number of static paths
	// A pod's rate is a quarter of the node's budget. A pod that sends one request at a time is slowed to
	// this rate, and never refused. The bounds on calls in flight keep queues short when pods exhaust the budget.
	Caller: share.Limit{PerSecond: 10, Burst: 15, InFlight: 2},
	Tenant: share.Limit{InFlight: 8},
}

// answerMetadata answers from the metadata service, and filters a listing down to
// what the caller may read.
func (p *provider) answerMetadata(ctx context.Context, t target, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	reply, refusal := p.metadata(ctx, t, &access.Caller)
	if refusal != nil || !t.listing || reply.Status != http.StatusOK {
		return reply, refusal
	}
	filtered := *reply
	filtered.Body = filterListing(t, reply.Body, &access.Grant)
	return &filtered, nil
}

// metadata reads a path through the cache. The caller must be allowed to read it.
func (p *provider) metadata(ctx context.Context, t target, caller *providers.Caller) (*providers.Reply, *providers.Refusal) {
	if p.imds.URL == nil {
		return p.regionOnly(t)
	}
	from := p.changing
	if t.class == paths.Static {
		from = p.static
	}
	reply, err := from.Get(ctx, t.upstream, caller)
	return reply, upstream.Failure(err, t.upstream)
}

func (p *provider) fetchMetadata(ctx context.Context, path string) (cache.Item[*providers.Reply], error) {
	var item cache.Item[*providers.Reply]
	t := resolve(path)
	if t.name == documentPath || t.name == partitionPath {
		ctx = upstream.Urgent(ctx) // STS cannot be called without them
	}
	got, err := p.imds.get(ctx, path)
	if err == nil && got.Status == http.StatusOK && t.name == documentPath {
		_, err = parseIdentityDocument(got.Body) // a malformed document would be cached for good
	}
	if err != nil {
		return item, err
	}

	item.Value = providers.NewReply(got.Status, cmp.Or(got.Header.Get("Content-Type"), "text/plain"), got.Body)
	item.Value.Header["Server"], item.Bytes = textHeader["Server"], len(got.Body)
	if t.class == paths.Sensitive && got.Status == http.StatusOK {
		item.Value.Disclosure = &providers.Disclosure{Path: path}
	}
	switch {
	case t.class != paths.Static:
		item.Expires = time.Now().Add(paths.ChangingTTL)
	case got.Status == http.StatusNotFound:
		item.Renews = time.Now().Add(absentTTL)
	}
	return item, nil
}

// regionOnly gives SDKs their region where there is no metadata service.
func (p *provider) regionOnly(t target) (*providers.Reply, *providers.Refusal) {
	switch {
	case !p.servesRegion(t):
		return nil, providers.Refuse(providers.ReasonUpstreamUnavailable, http.StatusNotFound,
			"%s does not exist here: there is no metadata service, so only credentials and the region are served", t.upstream)
	case t.name == documentPath:
		return jsonReply(field{"region", p.cfg.AWS.Region}), nil
	case t.name == zonePath:
		// The AWS CLI finds its region by dropping the zone's last letter.
		return textReply(p.cfg.AWS.Region + "a"), nil
	}
	return textReply(p.cfg.AWS.Region), nil
}

// servesRegion reports whether a path is answered where there is no instance. When AWS
// is federated the identity document is off by default, because it makes some agents
// report that they run on EC2.
func (p *provider) servesRegion(t target) bool {
	return t.name == regionPath ||
		t.name == zonePath && p.cfg.Federated ||
		t.name == documentPath && (!p.cfg.Federated || p.cfg.AWS.IdentityDocument)
}
