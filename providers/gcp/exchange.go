package gcp

import (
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

// federatedToken is a token from STS.
type federatedToken struct {
	*token
	// subject is the service account that the token stands for, as Google's trust names it.
	subject string
}

// fetchToken gets a token for a pod. With direct access that is the federated token itself.
func (p *provider) fetchToken(ctx context.Context, k key) (*token, error) {
	if k.Email != "" {
		return p.impersonate(ctx, k)
	}
	federated, err := p.exchange(ctx, k.subject, cmp.Or(k.Scopes, defaultScope), directLifetime)
	return federated.token, err
}

// iamRequest is the body of generateAccessToken or generateIdToken.
type iamRequest struct {
	Scope        []string `json:"scope,omitempty"`
	Audience     string   `json:"audience,omitempty"`
	IncludeEmail bool     `json:"includeEmail,omitempty"`
}

// impersonate gets a service account's token from IAM Credentials. It does not use the oauth2
// library, which has no call for an ID token, and would get a new federated token for every scope.
func (p *provider) impersonate(ctx context.Context, k key) (*token, error) {
	// The service account stands for its pods, so that the token counts against their namespace.
	federated, err := p.federatedTokens.Get(ctx, k.subject, &providers.Caller{Namespace: k.Namespace, UID: k.Namespace + "/" + k.ServiceAccount})
	if err != nil {
		return nil, err
	}
	method, request := ":generateAccessToken", iamRequest{Scope: strings.Fields(cmp.Or(k.Scopes, defaultScope))}
	if k.Audience != "" {
		method, request = ":generateIdToken", iamRequest{Audience: k.Audience, IncludeEmail: true}
	}
	bearer := federated.Token.Reveal()
	got := p.iam.Call(ctx, "v1/projects/-/serviceAccounts/"+k.Email+method, "", http.Header{"Authorization": {"Bearer " + bearer}}, string(providers.EncodeJSON(request)))
	var body struct {
		AccessToken cache.Secret
		ExpireTime  time.Time
		IDToken     cache.Secret `json:"token"`
	}
	switch {
	case got.Status == http.StatusUnauthorized:
		// The next attempt gets a new federated token.
		p.federatedTokens.Drop(func(s subject) bool { return s == k.subject })
		return nil, got.Unavailable(bearer)
	case got.Status != http.StatusOK || json.Unmarshal(got.Body, &body) != nil:
		return nil, iamAdvice(got, got.NoToken(bearer), k, p.pool.name+"/subject/"+federated.subject)
	case k.Audience == "":
		return &token{Token: body.AccessToken, Expires: body.ExpireTime}, nil
	}
	var claims jwt.RegisteredClaims
	if _, _, err := jwt.NewParser().ParseUnverified(body.IDToken.Reveal(), &claims); err != nil || claims.ExpiresAt == nil {
		return nil, got.Unavailable()
	}
	return &token{Token: body.IDToken, Expires: claims.ExpiresAt.Time}, nil
}

func (p *provider) fetchFederatedToken(ctx context.Context, s subject) (item cache.Item[federatedToken], err error) {
	if item.Value, err = p.exchange(ctx, s, defaultScope, 0); err == nil {
		// The token is dropped early, so that it cannot expire on its way to IAM Credentials.
		item.Expires = item.Value.Expires.Add(-time.Until(item.Value.Expires) / 10)
	}
	return item, err
}

// exchange trades a service account token for a federated token. A lifetime of zero asks for the
// shortest.
func (p *provider) exchange(ctx context.Context, s subject, scopes string, lifetime time.Duration) (federatedToken, error) {
	assertion, err := upstream.Mint(ctx, p.cfg.Tokens, s.Namespace, s.ServiceAccount, p.cfg.GCP.Audience(), lifetime)
	if err != nil {
		return federatedToken{}, err
	}
	ctx, got := p.sts.Record(ctx)
	client := &http.Client{Transport: p.sts, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	// A token source keeps its context and its token, so each exchange makes a new source.
	source, err := externalaccount.NewTokenSource(context.WithValue(ctx, oauth2.HTTPClient, client), externalaccount.Config{
		Audience:             p.cfg.GCP.Audience(),
		SubjectTokenType:     "urn:ietf:params:oauth:token-type:jwt",
		SubjectTokenSupplier: subjectToken(assertion),
		TokenURL:             p.sts.URL.JoinPath("v1/token").String(),
		Scopes:               strings.Fields(scopes),
	})
	if err != nil {
		return federatedToken{}, err
	}
	issued, err := source.Token()
	if err != nil || issued.AccessToken == "" {
		return federatedToken{}, stsAdvice(got.NoToken(assertion.Token.Reveal()), p.pool, assertion)
	}
	return federatedToken{&token{Token: cache.NewSecret(issued.AccessToken), Expires: issued.Expiry}, assertion.Subject}, nil
}

// subjectToken hands a service account token to the library.
type subjectToken upstream.Assertion

func (s subjectToken) SubjectToken(context.Context, externalaccount.SupplierOptions) (string, error) {
	return s.Token.Reveal(), nil
}
