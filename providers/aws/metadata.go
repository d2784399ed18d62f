package aws

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	// holdTime is just under the second after which botocore, Java and
	// JavaScript give up. To them a 503 is final, so it comes as late as it can.
	holdTime = 900 * time.Millisecond
	// absentRecheck is how long a static path's 404 is believed.
	absentRecheck = time.Minute
)

func (p *provider) newMetadataCache() *cache.Cache[string, *providers.Reply] {
	return cache.New(cache.Config[string, *providers.Reply]{
		Fetch:      p.fetchMetadata,
		Wait:       holdTime,
		FailureTTL: 500 * time.Millisecond,
		PerCaller:  512, // over the number of static paths
		// A quarter of the node's budget. A pod that asks for one thing after
		// another is slowed to this, never refused.
		CallerRate:  10,
		CallerBurst: 15,
		// Once several pods have spent the budget, they queue with the rest.
		CallerInFlight: 2,
	})
}

// metadata answers a path that the caller may read.
func (p *provider) metadata(ctx context.Context, t target, asker *providers.Caller) (*providers.Reply, *providers.Refusal) {
	if p.imds == nil {
		return p.regionOnly(t)
	}
	from := p.changing
	if t.class == paths.Static {
		from = p.static
	}
	reply, err := from.Get(ctx, t.upstream, asker)
	if err != nil {
		return nil, upstream.Failure(err, providers.ReasonUpstreamUnavailable, t.upstream)
	}
	return reply, nil
}

func (p *provider) fetchMetadata(ctx context.Context, path string) (cache.Item[*providers.Reply], error) {
	var item cache.Item[*providers.Reply]
	t, _ := p.table.resolve(path)
	if t.name == documentPath || t.name == partitionPath {
		ctx = upstream.Urgent(ctx) // STS cannot be called without them
	}
	got, err := p.imds.get(ctx, path)
	if err == nil && got.Status == http.StatusOK && t.name == documentPath {
		_, err = parseIdentityDocument(got.Body) // or a malformed one would be kept for good
	}
	if err != nil {
		return item, upstreamRefusal(providers.ReasonUpstreamUnavailable, path, err)
	}

	item.Value = textReply(got.Status, got.Body)
	if kind := got.Header.Get("Content-Type"); kind != "" {
		item.Value.Header.Set("Content-Type", kind)
	}
	if t.class == paths.Sensitive && got.Status == http.StatusOK {
		item.Value.Disclosure = &providers.Disclosure{Path: path}
	}
	switch {
	case t.class != paths.Static:
		item.Expires = time.Now().Add(paths.ChangingTTL)
	case got.Status == http.StatusNotFound:
		item.Renews = time.Now().Add(absentRecheck)
	}
	return item, nil
}

// upstreamRefusal words a failed call to the metadata service. Its status is
// never passed on: a 401 or a 403 would be about the proxy, not the pod.
func upstreamRefusal(reason providers.Reason, wanted string, err error) *providers.Refusal {
	refusal := providers.Refuse(reason, http.StatusServiceUnavailable, "could not get %s from upstream: %v", wanted, err)
	failure, answered := errors.AsType[*statusError](err)
	switch {
	case !answered:
		refusal.Fix = "if this lasts, run imds-proxy doctor on the node"
	case failure.Status == http.StatusForbidden:
		refusal.Fix = "turn the instance's metadata service on: aws ec2 modify-instance-metadata-options --instance-id ID --http-endpoint enabled"
	default:
		refusal.RetryAfter = upstream.RetryAfter(failure.Header)
	}
	return refusal
}
