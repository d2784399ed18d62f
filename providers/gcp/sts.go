package gcp

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google/externalaccount"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// directLifetime is asked of the API server for direct access alone: a federated
// token expires with the one that bought it, and clients want over five minutes left.
const directLifetime = time.Hour

// bearer is a federated token, with the claims of the token that bought it.
type bearer struct {
	rawToken
	claims upstream.Claims
}

// direct returns a federated token for the pod itself to use.
func (p *provider) direct(ctx context.Context, k key) (rawToken, *providers.Refusal) {
	got, refusal := p.exchange(ctx, k.subject, cmp.Or(k.Scopes, defaultScope), directLifetime)
	return got.rawToken, refusal
}

func (p *provider) fetchBearer(ctx context.Context, s subject) (cache.Item[bearer], error) {
	got, refusal := p.exchange(ctx, s, defaultScope, 0)
	if refusal != nil {
		return cache.Item[bearer]{}, refusal
	}
	// It is given up early, so that it cannot expire on its way to IAM Credentials.
	return cache.Item[bearer]{Value: got, Expires: got.expires.Add(-time.Until(got.expires) / 10)}, nil
}

// mint returns a token of the service account. A lifetime of zero is the shortest.
func (p *provider) mint(ctx context.Context, s subject, lifetime time.Duration) (string, error) {
	if p.cfg.Tokens == nil {
		return "", providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "an identity on Google needs a service account token, and this caller is no pod").
			WithFix("use --callers kubernetes, or a sidecar with --token-file")
	}
	return p.cfg.Tokens.Token(ctx, s.Namespace, s.ServiceAccount, p.cfg.GCP.Audience(), lifetime)
}

// exchange buys a federated token from STS.
func (p *provider) exchange(ctx context.Context, s subject, scopes string, lifetime time.Duration) (bearer, *providers.Refusal) {
	minted, err := p.mint(ctx, s, lifetime)
	if err != nil {
		return bearer{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a service account token")
	}
	call := &stsCall{client: p.sts.client, subjectToken: providers.NewSecret(minted)}
	// A source keeps its context and its token, so each exchange has its own.
	source, err := externalaccount.NewTokenSource(context.WithValue(ctx, oauth2.HTTPClient, call.httpClient()), externalaccount.Config{
		Audience:             p.cfg.GCP.Audience(),
		SubjectTokenType:     "urn:ietf:params:oauth:token-type:jwt",
		SubjectTokenSupplier: call,
		TokenURL:             p.sts.url.JoinPath("v1/token").String(),
		Scopes:               strings.Fields(scopes),
	})
	if err != nil {
		return bearer{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a client of Google's STS")
	}
	claims := upstream.ReadClaims(minted, s.Namespace, s.ServiceAccount, p.cfg.GCP.Audience())
	// The library's error quotes the reply, which may hold a token, so it is never shown.
	got, err := source.Token()
	switch {
	case err == nil && got.AccessToken != "":
		return bearer{rawToken{providers.NewSecret(got.AccessToken), got.Expiry}, claims}, nil
	case call.reply == nil:
		return bearer{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, p.sts.name, call.err)
	}
	return bearer{}, p.stsRefusal(call.reply, claims, minted)
}

// stsCall is one exchange. It keeps the reply, which the library flattens into text.
type stsCall struct {
	client       *http.Client
	subjectToken providers.Secret
	reply        *upstream.Reply
	err          error
}

func (c *stsCall) httpClient() *http.Client {
	return &http.Client{Transport: c, CheckRedirect: c.client.CheckRedirect}
}

func (c *stsCall) SubjectToken(context.Context, externalaccount.SupplierOptions) (string, error) {
	return c.subjectToken.Reveal(), nil
}

func (c *stsCall) RoundTrip(r *http.Request) (*http.Response, error) {
	if c.reply, c.err = upstream.Read(c.client.Transport.RoundTrip(r)); c.err != nil {
		return nil, c.err
	}
	return c.reply.Response(r), nil
}
