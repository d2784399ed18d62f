package aws

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/sts"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// node is what calls to STS need to know of the machine.
type node struct {
	providers.Node
	partition string
	// stsRegion is what calls to STS are signed for.
	stsRegion string
}

// Discover learns the node's region, account and partition.
func (p *provider) Discover(ctx context.Context) (providers.Node, error) {
	n, err := p.discover(ctx)
	if err != nil {
		return providers.Node{}, err
	}
	return n.Node, nil
}

func (p *provider) discover(ctx context.Context) (*node, error) {
	if n := p.node.Load(); n != nil {
		return n, nil
	}
	n := &node{Node: providers.Node{Cloud: providers.AWS, Region: p.cfg.AWS.Region, BaseRoleARN: p.cfg.AWS.BaseRoleARN}}
	n.partition = partitionOf(n.Region)
	if p.imds != nil {
		if err := p.askAboutNode(ctx, n); err != nil {
			return nil, err
		}
	}
	n.stsRegion = signingRegion(p.cfg.AWS.STSEndpoint, n.Region)
	if given := p.cfg.AWS.STSEndpoint; given != nil {
		n.CredentialService = given.Redacted()
	} else {
		endpoint, err := sts.NewDefaultEndpointResolverV2().ResolveEndpoint(ctx, sts.EndpointParameters{Region: &n.Region})
		if err != nil {
			return nil, fmt.Errorf("finding STS in %s: %w; set --aws-sts-endpoint", n.Region, err)
		}
		n.CredentialService = endpoint.URI.String()
	}
	p.node.Store(n)
	return n, nil
}

func (p *provider) askAboutNode(ctx context.Context, n *node) error {
	reply, err := p.awaitStatic(ctx, documentPath)
	if err != nil {
		return err
	}
	document, err := parseIdentityDocument(reply.Body)
	if err != nil {
		return upstreamRefusal(providers.ReasonUpstreamUnavailable, latestPrefix+documentPath, err)
	}
	if reply, err = p.awaitStatic(ctx, partitionPath); err != nil {
		return err
	}
	n.Region, n.Account = cmp.Or(n.Region, document.Region), document.AccountID
	n.partition = strings.TrimSpace(string(reply.Body))
	if reply.Status != http.StatusOK || !strings.HasPrefix(n.partition, "aws") || !plainName(n.partition) {
		n.partition = partitionOf(document.Region)
	}
	n.BaseRoleARN = cmp.Or(n.BaseRoleARN, iamARN(n.partition, n.Account, "role/"))
	return nil
}

// awaitStatic waits until a fetch is over, even past requestTimeout.
func (p *provider) awaitStatic(ctx context.Context, name string) (*providers.Reply, error) {
	for {
		reply, err := p.static.Get(ctx, latestPrefix+name, nil)
		if !errors.Is(err, cache.ErrPending) {
			return reply, err
		}
	}
}

type identityDocument struct {
	Region    string `json:"region"`
	AccountID string `json:"accountId"`
}

func parseIdentityDocument(body []byte) (identityDocument, error) {
	var document identityDocument
	if json.Unmarshal(body, &document) != nil || !validRegion(document.Region) || !paths.Shaped(document.AccountID, "000000000000") {
		return document, errors.New("the reply is not an identity document with a region and an account")
	}
	return document, nil
}

const (
	// maxNodeLife is twice what EC2 gives.
	maxNodeLife = 12 * time.Hour
	// maxNodeRenewalInterval bounds how long a change of the instance's role goes unseen.
	maxNodeRenewalInterval = 15 * time.Minute
)

// fetchNodeCredential reads the credentials of the instance's own role. The
// SDK's provider would hide the role's name, and shorten the expiry.
func (p *provider) fetchNodeCredential(ctx context.Context) (cache.Item[*credential], error) {
	var item cache.Item[*credential]
	if p.imds == nil {
		return item, refused("there is no metadata service here, and so no node role").
			WithFix("use via: web-identity, with a service account token")
	}
	n, err := p.discover(ctx)
	if err != nil {
		return item, err
	}
	c, err := p.readNodeCredential(upstream.Urgent(ctx))
	if _, isRefusal := errors.AsType[*providers.Refusal](err); isRefusal {
		return item, err
	} else if err != nil {
		return item, upstreamRefusal(providers.ReasonCredentialUnavailable, "the node's credentials", err)
	}
	now := time.Now()
	c.limit(now.Add(maxNodeLife))
	c.prepareReplies(nodeIdentity, n.Account)
	// EC2 offers new credentials at least five minutes before these expire, so
	// asking again at half of the remaining time finds them soon enough.
	renews := now.Add(min(time.Until(cache.HalfLife(c.expires)), maxNodeRenewalInterval))
	return cache.Item[*credential]{Value: c, Expires: c.expires, Renews: renews}, nil
}

func (p *provider) readNodeCredential(ctx context.Context) (*credential, error) {
	listing, err := p.imds.get(ctx, latestPrefix+credentialsDir)
	if err != nil {
		return nil, err
	}
	role := strings.TrimSpace(string(listing.Body))
	if listing.Status == http.StatusNotFound || role == "" {
		return nil, refused("the node has no IAM role").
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
	// The parser's error could quote the secrets near the mistake.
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
