package aws

import (
	"cmp"
	"context"
	"net/url"
	"regexp"
	"strings"
	"time"

	awssdk "github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/aws-sdk-go-v2/service/sts/types"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	// sessionLength is allowed by every role, and is the longest session that a chained role may have.
	sessionLength = time.Hour
	stsAudience   = "sts.amazonaws.com"
)

// newSTS reads nothing from the environment. Each call sets its own region and signer.
func newSTS(client *upstream.Client) *sts.Client {
	options := sts.Options{HTTPClient: smithyhttp.ClientDoFunc(client.RoundTrip), Retryer: retryOnce(100*time.Millisecond, "InvalidIdentityToken")}
	if client.URL != nil {
		options.BaseEndpoint = new(client.URL.String())
	}
	return sts.New(options)
}

func (p *provider) assumeRole(ctx context.Context, n *node, s session, signerRole string) (*credential, error) {
	signedBy := session{Via: providers.ViaNode}
	if signerRole != "" {
		signedBy = session{Via: providers.ViaAssumeRole, Role: completeRole(signerRole, n.BaseRoleARN), GivenName: ownSession}
	}
	input := &sts.AssumeRoleInput{
		RoleArn:         &s.Role,
		RoleSessionName: new(s.name()),
		DurationSeconds: new(int32(sessionLength.Seconds())),
		PolicyArns:      s.policies(),
	}
	input.Tags, input.TransitiveTagKeys = s.tags(p.cfg.AWS.ClusterARN)
	if s.ExternalID != "" {
		input.ExternalId = &s.ExternalID
	}
	asked := time.Now()
	ctx, got := p.stsUpstream.Record(ctx)
	for retried := false; ; retried = true {
		signer, err := p.signers.Cache.Get(ctx, signedBy, nil)
		if err != nil {
			return nil, err
		}
		output, err := p.sts.AssumeRole(ctx, input, func(o *sts.Options) { o.Region, o.Credentials = n.stsRegion, signer })
		if err == nil {
			return newCredential(s, output.Credentials, asked), nil
		}
		if code := errorCode(err); retried || code != "ExpiredToken" && code != "InvalidClientTokenId" {
			principal := completeRole(signer.Role, iamARN(n.partition, n.Account, "role/"))
			return nil, stsRefusal(err, got, n, assumeRoleAdvice(s, principal), signer.Token.Reveal(), signer.SecretKey.Reveal(), s.ExternalID)
		}
		// The instance's role was replaced. Only the first call to notice drops the signers. Otherwise
		// each call would drop the signers that another call had just fetched.
		if current, _ := p.signers.Cache.Get(ctx, signedBy, nil); current == signer {
			p.signers.Drop(func(session) bool { return true })
		}
	}
}

func (p *provider) assumeRoleWithWebIdentity(ctx context.Context, n *node, s session) (*credential, error) {
	asked := time.Now()
	assertion, err := upstream.Mint(ctx, p.cfg.Tokens, s.Namespace, s.ServiceAccount, p.cfg.AWS.TokenAudience, 0)
	if err != nil {
		return nil, err
	}
	ctx, got := p.stsUpstream.Record(ctx)
	output, err := p.sts.AssumeRoleWithWebIdentity(ctx, &sts.AssumeRoleWithWebIdentityInput{
		RoleArn:          &s.Role,
		RoleSessionName:  new(s.name()),
		DurationSeconds:  new(int32(sessionLength.Seconds())),
		PolicyArns:       s.policies(),
		WebIdentityToken: new(assertion.Token.Reveal()),
	}, func(o *sts.Options) { o.Region = n.stsRegion })
	if err != nil {
		return nil, stsRefusal(err, got, n, webIdentityAdvice(s, assertion, err), assertion.Token.Reveal())
	}
	return newCredential(s, output.Credentials, asked), nil
}

func newCredential(s session, keys *types.Credentials, asked time.Time) *credential {
	keys = cmp.Or(keys, &types.Credentials{}) // Prepare refuses a credential without keys
	return &credential{
		Role: s.Role, Account: parseRoleARN(s.Role).account, AccessKeyID: awssdk.ToString(keys.AccessKeyId),
		SecretKey: cache.NewSecret(awssdk.ToString(keys.SecretAccessKey)), Token: cache.NewSecret(awssdk.ToString(keys.SessionToken)),
		Updated: asked, Expires: awssdk.ToTime(keys.Expiration),
	}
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
