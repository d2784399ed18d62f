package aws

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	awssdk "github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/aws-sdk-go-v2/service/sts/types"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	// sessionLength suits every role, and is the most that chained roles may have.
	sessionLength = time.Hour
	stsAudience   = "sts.amazonaws.com"
)

// newSTS reads nothing from the environment. Each call brings region and signer.
func newSTS(endpoint *url.URL, client *http.Client) *sts.Client {
	options := sts.Options{HTTPClient: keepingErrors(client), Retryer: retryOnce(100*time.Millisecond, "InvalidIdentityToken")}
	if endpoint != nil {
		options.BaseEndpoint = awssdk.String(endpoint.String())
	}
	return sts.New(options)
}

// stsCall is one way to have STS start a session. Its errors are refusals.
type stsCall func(ctx context.Context, n *node, s session) (*types.Credentials, error)

// startSession does what every way to a role has in common.
func (p *provider) startSession(ctx context.Context, s session, call stsCall) (cache.Item[*credential], error) {
	var item cache.Item[*credential]
	n, err := p.discover(ctx)
	if err != nil {
		return item, err
	}
	role, ok := parseRoleARN(s.Role)
	if !ok || role.name == "" {
		return item, providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "%q is not a role's ARN", s.Role)
	}
	if role.partition != n.partition {
		return item, providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden,
			"%s is in the partition %s, and cannot be assumed from the node's, %s", s.Role, role.partition, n.partition).
			WithFix("name a role whose ARN starts with arn:%s:", n.partition)
	}

	asked := time.Now()
	keys, err := call(ctx, n, s)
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

// assumeRoleForPod signs as the intermediate role if there is one, or as the node.
func (p *provider) assumeRoleForPod(ctx context.Context, n *node, s session) (*types.Credentials, error) {
	signer := session{Via: providers.ViaNode}
	if role := p.cfg.AWS.IntermediateRole; role != "" {
		signer = session{Via: providers.ViaAssumeRole, Role: completeRole(role, n.BaseRoleARN), GivenName: ownSession}
	}
	return p.assumeRole(ctx, n, s, signer)
}

func (p *provider) fetchSigner(ctx context.Context, s session) (cache.Item[*credential], error) {
	if s.Via == providers.ViaNode {
		return p.fetchNodeCredential(ctx)
	}
	return p.startSession(ctx, s, func(ctx context.Context, n *node, s session) (*types.Credentials, error) {
		return p.assumeRole(ctx, n, s, session{Via: providers.ViaNode})
	})
}

func (p *provider) assumeRole(ctx context.Context, n *node, s, signedBy session) (*types.Credentials, error) {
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
			// The instance's role was replaced. Only the first call to notice
			// forgets the signers, or each would discard the others' new ones.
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
		return nil, providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden,
			"%s is to be assumed with a service account token, and there are no service accounts here", s.Role).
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
