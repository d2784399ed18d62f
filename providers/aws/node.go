package aws

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	// maxNodeLife is twice what EC2 gives.
	maxNodeLife = 12 * time.Hour
	// nodeRecheck bounds how long a change of the instance's role goes unseen.
	nodeRecheck = 15 * time.Minute
)

// fetchNodeCredential reads the credentials of the instance's own role. The
// SDK's provider would hide the role's name, and shorten the expiry.
func (p *provider) fetchNodeCredential(ctx context.Context) (cache.Item[*credential], error) {
	var item cache.Item[*credential]
	if p.imds == nil {
		return item, providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden,
			"there is no metadata service here, and so no node role").
			WithFix("use via: web-identity, with a service account token")
	}
	n, err := p.discover(ctx)
	if err != nil {
		return item, err
	}
	c, err := p.readNodeCredential(upstream.Urgent(ctx))
	if _, worded := errors.AsType[*providers.Refusal](err); worded {
		return item, err
	} else if err != nil {
		return item, upstreamRefusal(providers.ReasonCredentialUnavailable, "the node's credentials", err)
	}
	now := time.Now()
	c.limit(now.Add(maxNodeLife))
	c.prepareReplies(nodeIdentity, n.Account)
	// The next set appears five minutes or more before this one ends, so asking
	// again at half of what is left finds it in time.
	renews := now.Add(min(time.Until(cache.HalfLife(c.expires)), nodeRecheck))
	return cache.Item[*credential]{Value: c, Expires: c.expires, Renews: renews}, nil
}

func (p *provider) readNodeCredential(ctx context.Context) (*credential, error) {
	listing, err := p.imds.get(ctx, latestPrefix+credentialsDir)
	if err != nil {
		return nil, err
	}
	role := strings.TrimSpace(string(listing.Body))
	if listing.Status == http.StatusNotFound || role == "" {
		return nil, providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "the node has no IAM role").
			WithFix("attach an instance profile to it, or give the pod its role through via: web-identity")
	}
	if !plainName(role) || !plainSegment(role) {
		return nil, errors.New("the list of roles is not one role's name")
	}

	reply, err := p.imds.get(ctx, latestPrefix+credentialsDir+role)
	if err != nil {
		return nil, err
	}
	var document struct {
		credentialDocument
		Message string
	}
	// The parser's error could quote the secrets around the fault.
	if reply.Status != http.StatusOK || json.Unmarshal(reply.Body, &document) != nil {
		return nil, fmt.Errorf("the reply for the role %s is not a credentials document", role)
	}
	if !strings.EqualFold(document.Code, "Success") {
		return nil, fmt.Errorf("EC2 has none for the role %s: %s", role, upstream.Excerpt(document.Code+": "+document.Message))
	}
	c := &credential{
		role:        role,
		accessKeyID: document.AccessKeyID,
		secretKey:   providers.NewSecret(document.SecretAccessKey),
		token:       providers.NewSecret(document.Token),
	}
	if c.expires, err = time.Parse(time.RFC3339, document.Expiration); err != nil || !c.usable() {
		return nil, fmt.Errorf("the reply for the role %s lacks a key or the expiry", role)
	}
	return c, nil
}
