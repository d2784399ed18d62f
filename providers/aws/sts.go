package aws

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	awssdk "github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/aws-sdk-go-v2/service/sts/types"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	// sessionLength is allowed by every role, and is the most that a chained role may have.
	sessionLength = time.Hour
	stsAudience   = "sts.amazonaws.com"
)

// newSTS reads nothing from the environment. Each call sets its own region and signer.
func newSTS(endpoint *url.URL, client *http.Client) *sts.Client {
	options := sts.Options{HTTPClient: keepingErrors(client), Retryer: retryOnce(100*time.Millisecond, "InvalidIdentityToken")}
	if endpoint != nil {
		options.BaseEndpoint = awssdk.String(endpoint.String())
	}
	return sts.New(options)
}

// fetchSession gets a pod's credential.
func (p *provider) fetchSession(ctx context.Context, s session) (cache.Item[*credential], error) {
	return p.fetch(ctx, s, p.cfg.AWS.IntermediateRole)
}

// fetchSigner gets a credential of the proxy's own: the node's, or the intermediate role's.
func (p *provider) fetchSigner(ctx context.Context, s session) (cache.Item[*credential], error) {
	return p.fetch(ctx, s, "")
}

// fetch gets a session's credential. AssumeRole is signed by signerRole, or by the
// node's role if that is empty.
func (p *provider) fetch(ctx context.Context, s session, signerRole string) (cache.Item[*credential], error) {
	if s.Via == providers.ViaNode {
		return p.fetchNodeCredential(ctx)
	}
	var item cache.Item[*credential]
	n, err := p.discover(ctx)
	if err != nil {
		return item, err
	}
	role, ok := parseRoleARN(s.Role)
	if !ok || role.name == "" {
		return item, refused("%q is not a role's ARN", s.Role)
	}
	if role.partition != n.partition {
		return item, refused("%s is in the partition %s, and cannot be assumed from the node's, %s", s.Role, role.partition, n.partition).
			WithFix("name a role whose ARN starts with arn:%s:", n.partition)
	}

	asked := time.Now()
	var keys *types.Credentials
	switch s.Via {
	case providers.ViaAssumeRole:
		keys, err = p.assumeRole(ctx, n, s, signerRole)
	case providers.ViaWebIdentity:
		keys, err = p.assumeRoleWithWebIdentity(ctx, n, s)
	default:
		err = refused("via: %s is not a way to an AWS role", s.Via)
	}
	if err != nil {
		return item, err
	}
	if keys == nil {
		keys = &types.Credentials{}
	}
	c := &credential{
		role:        s.Role,
		accessKeyID: awssdk.ToString(keys.AccessKeyId),
		secretKey:   providers.NewSecret(awssdk.ToString(keys.SecretAccessKey)),
		token:       providers.NewSecret(awssdk.ToString(keys.SessionToken)),
		expires:     awssdk.ToTime(keys.Expiration),
	}
	if !c.usable() {
		return item, errors.New("the reply of STS lacks a key or the expiry")
	}
	c.limit(asked.Add(sessionLength))
	c.prepareReplies(s.Role, role.account)
	return cache.Item[*credential]{Value: c, Expires: c.expires, Renews: cache.HalfLife(c.expires)}, nil
}

func (p *provider) assumeRole(ctx context.Context, n *node, s session, signerRole string) (*types.Credentials, error) {
	signedBy := session{Via: providers.ViaNode}
	if signerRole != "" {
		signedBy = session{Via: providers.ViaAssumeRole, Role: completeRole(signerRole, n.BaseRoleARN), GivenName: ownSession}
	}
	input := &sts.AssumeRoleInput{
		RoleArn:         &s.Role,
		RoleSessionName: awssdk.String(s.name()),
		DurationSeconds: awssdk.Int32(int32(sessionLength.Seconds())),
		PolicyArns:      s.policies(),
	}
	input.Tags, input.TransitiveTagKeys = s.tags(p.cfg.AWS.ClusterARN)
	if s.ExternalID != "" {
		input.ExternalId = &s.ExternalID
	}
	for retried := false; ; retried = true {
		signer, err := p.signers.Cache.Get(ctx, signedBy, nil)
		if err != nil {
			return nil, err
		}
		output, err := p.sts.AssumeRole(ctx, input, func(o *sts.Options) { o.Region, o.Credentials = n.stsRegion, signer })
		if err == nil {
			return output.Credentials, nil
		}
		if !retried && staleSigner(err) {
			// The instance's role was replaced. Only the first call to notice drops
			// the signers, or each call would drop those that another had just fetched.
			if current, _ := p.signers.Cache.Get(ctx, signedBy, nil); current == signer {
				p.signers.Drop(func(session) bool { return true })
			}
			continue
		}
		principal := completeRole(signer.role, iamARN(n.partition, n.Account, "role/"))
		return nil, stsFailure{
			session: s, node: n, denied: assumeRoleAdvice(s, principal),
			secrets: []string{signer.token.Reveal(), signer.secretKey.Reveal(), s.ExternalID},
		}.refusal(err)
	}
}

func (p *provider) assumeRoleWithWebIdentity(ctx context.Context, n *node, s session) (*types.Credentials, error) {
	if p.cfg.Tokens == nil {
		return nil, refused("%s is to be assumed with a service account token, and there are no service accounts here", s.Role).
			WithFix("run the proxy in a cluster, or on EC2 use via: assume-role")
	}
	token, err := p.cfg.Tokens.Token(ctx, s.Namespace, s.ServiceAccount, p.cfg.AWS.TokenAudience, 0)
	if err != nil {
		return nil, err
	}
	output, err := p.sts.AssumeRoleWithWebIdentity(ctx, &sts.AssumeRoleWithWebIdentityInput{
		RoleArn:          &s.Role,
		RoleSessionName:  awssdk.String(s.name()),
		DurationSeconds:  awssdk.Int32(int32(sessionLength.Seconds())),
		PolicyArns:       s.policies(),
		WebIdentityToken: &token,
	}, func(o *sts.Options) { o.Region = n.stsRegion })
	if err != nil {
		claims := upstream.ReadClaims(token, s.Namespace, s.ServiceAccount, p.cfg.AWS.TokenAudience)
		return nil, stsFailure{
			session: s, node: n, denied: webIdentityAdvice(s, claims), badToken: issuerAdvice(s, claims, err),
			secrets: []string{token},
		}.refusal(err)
	}
	return output.Credentials, nil
}

// regionalHost matches STS's hosts in every partition: plain, FIPS, dual-stack,
// and those of VPC endpoints.
var regionalHost = regexp.MustCompile(`(?:^|\.)sts(?:-fips)?\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.`)

// signingRegion is the region that STS at endpoint wants calls signed for. It returns
// fallback if the host names no region, or there is no endpoint.
func signingRegion(endpoint *url.URL, fallback string) string {
	host := strings.ToLower(strings.TrimSuffix(cmp.Or(endpoint, &url.URL{}).Hostname(), "."))
	if host == "sts.amazonaws.com" {
		return "us-east-1"
	}
	if match := regionalHost.FindStringSubmatch(host); match != nil {
		return match[1]
	}
	return fallback
}
