package gcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google/externalaccount"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// directLifetime is the lifetime of the service account token for direct access. A federated
// token expires with the token that it was exchanged for, and clients want over five minutes left.
const directLifetime = time.Hour

// federatedToken is a token from STS, with the claims of the service account token that it was exchanged for.
type federatedToken struct {
	rawToken
	claims upstream.Claims
}

// direct returns a federated token for the pod itself to use.
func (p *provider) direct(ctx context.Context, k key) (rawToken, *providers.Refusal) {
	got, refusal := p.exchange(ctx, k.subject, cmp.Or(k.Scopes, defaultScope), directLifetime)
	return got.rawToken, refusal
}

// iamRequest is the body of generateAccessToken or generateIdToken.
type iamRequest struct {
	Scope        []string `json:"scope,omitempty"`
	Audience     string   `json:"audience,omitempty"`
	IncludeEmail bool     `json:"includeEmail,omitempty"`
}

// impersonate gets a service account's token from IAM Credentials. The library has
// no call for an ID token, and would get a new federated token for every scope.
func (p *provider) impersonate(ctx context.Context, k key) (rawToken, *providers.Refusal) {
	federated, err := p.federatedTokens.Get(ctx, k.subject, nil)
	if err != nil {
		return rawToken{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a federated token")
	}
	method, request := ":generateAccessToken", iamRequest{Scope: strings.Fields(cmp.Or(k.Scopes, defaultScope))}
	if k.Audience != "" {
		method, request = ":generateIdToken", iamRequest{Audience: k.Audience, IncludeEmail: true}
	}
	reply, err := p.iam.post(ctx, "v1/projects/-/serviceAccounts/"+k.Email+method, federated.value, request)
	if err != nil {
		return rawToken{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, p.iam.name, err)
	}
	if got, ok := readToken(reply); ok {
		return got, nil
	}
	if reply.Status == http.StatusUnauthorized {
		p.federatedTokens.Drop(func(s subject) bool { return s == k.subject })
	}
	return rawToken{}, p.iamRefusal(reply, k, federated)
}

func (s *service) post(ctx context.Context, path string, token providers.Secret, request iamRequest) (*upstream.Reply, error) {
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url.JoinPath(path).String(), bytes.NewReader(encode(request)))
	if err != nil {
		return nil, err
	}
	r.Header.Set("Authorization", "Bearer "+token.Reveal())
	r.Header.Set("Content-Type", "application/json")
	return upstream.Read(s.client.Do(r)) //nolint:bodyclose // Read closes it
}

func readToken(reply *upstream.Reply) (rawToken, bool) {
	var body struct {
		AccessToken string    `json:"accessToken"`
		ExpireTime  time.Time `json:"expireTime"`
		IDToken     string    `json:"token"`
	}
	if reply.Status != http.StatusOK || json.Unmarshal(reply.Body, &body) != nil {
		return rawToken{}, false
	}
	if body.IDToken == "" {
		return rawToken{providers.NewSecret(body.AccessToken), body.ExpireTime}, body.AccessToken != "" && !body.ExpireTime.IsZero()
	}
	var claims jwt.RegisteredClaims
	if _, _, err := jwt.NewParser().ParseUnverified(body.IDToken, &claims); err != nil || claims.ExpiresAt == nil {
		return rawToken{}, false
	}
	return rawToken{providers.NewSecret(body.IDToken), claims.ExpiresAt.Time}, true
}

func (p *provider) fetchFederatedToken(ctx context.Context, s subject) (cache.Item[federatedToken], error) {
	got, refusal := p.exchange(ctx, s, defaultScope, 0)
	if refusal != nil {
		return cache.Item[federatedToken]{}, refusal
	}
	// It is dropped early, so that it cannot expire on its way to IAM Credentials.
	return cache.Item[federatedToken]{Value: got, Expires: got.expires.Add(-time.Until(got.expires) / 10)}, nil
}

// exchange trades a service account token for a federated token. A lifetime of zero is the shortest.
func (p *provider) exchange(ctx context.Context, s subject, scopes string, lifetime time.Duration) (federatedToken, *providers.Refusal) {
	if p.cfg.Tokens == nil {
		return federatedToken{}, providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "an identity on Google needs a service account token, and this caller is no pod").
			WithFix("use --callers kubernetes, or a sidecar with --token-file")
	}
	minted, err := p.cfg.Tokens.Token(ctx, s.Namespace, s.ServiceAccount, p.cfg.GCP.Audience(), lifetime)
	if err != nil {
		return federatedToken{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a service account token")
	}
	call := &stsCall{client: p.sts.client, subjectToken: providers.NewSecret(minted)}
	client := &http.Client{Transport: call, CheckRedirect: p.sts.client.CheckRedirect}
	// A token source keeps its context and its token, so each exchange makes a new source.
	source, err := externalaccount.NewTokenSource(context.WithValue(ctx, oauth2.HTTPClient, client), externalaccount.Config{
		Audience:             p.cfg.GCP.Audience(),
		SubjectTokenType:     "urn:ietf:params:oauth:token-type:jwt",
		SubjectTokenSupplier: call,
		TokenURL:             p.sts.url.JoinPath("v1/token").String(),
		Scopes:               strings.Fields(scopes),
	})
	if err != nil {
		return federatedToken{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a client of Google's STS")
	}
	claims := upstream.ReadClaims(minted, s.Namespace, s.ServiceAccount, p.cfg.GCP.Audience())
	// The library's error quotes the reply, which may hold a token, so it is never shown.
	got, err := source.Token()
	switch {
	case err == nil && got.AccessToken != "":
		return federatedToken{rawToken{providers.NewSecret(got.AccessToken), got.Expiry}, claims}, nil
	case call.reply == nil:
		return federatedToken{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, p.sts.name, call.err)
	}
	return federatedToken{}, p.stsRefusal(call.reply, claims, minted)
}

// stsCall is one exchange. It keeps the reply, which the library flattens into text.
type stsCall struct {
	client       *http.Client
	subjectToken providers.Secret
	reply        *upstream.Reply
	err          error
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
