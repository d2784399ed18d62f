package aws

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/service/sts"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// node holds the facts about the machine that calls to STS need.
type node struct {
	providers.Node
	partition string
	// stsRegion is the region for which calls to STS are signed.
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
	if p.imds.URL != nil {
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
		return err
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

// awaitStatic gets a static path. It waits until the fetch is over, even past requestTimeout.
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
	if json.Unmarshal(body, &document) != nil || !regionSyntax.MatchString(document.Region) || !paths.Shaped(document.AccountID, "000000000000") {
		return document, errors.New("the node's metadata service gave no identity document with a region and an account")
	}
	return document, nil
}
