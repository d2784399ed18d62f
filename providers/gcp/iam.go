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

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// iamRequest is the body of generateAccessToken or generateIdToken.
type iamRequest struct {
	Scope        []string `json:"scope,omitempty"`
	Audience     string   `json:"audience,omitempty"`
	IncludeEmail bool     `json:"includeEmail,omitempty"`
}

// impersonate gets a service account's token from IAM Credentials. The library has
// no call for an ID token, and would buy a new federated token for every scope.
func (p *provider) impersonate(ctx context.Context, k key) (rawToken, *providers.Refusal) {
	b, err := p.bearers.Get(ctx, k.subject, nil)
	if err != nil {
		return rawToken{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a federated token")
	}
	method, request := ":generateAccessToken", iamRequest{Scope: strings.Fields(cmp.Or(k.Scopes, defaultScope))}
	if k.Audience != "" {
		method, request = ":generateIdToken", iamRequest{Audience: k.Audience, IncludeEmail: true}
	}
	reply, err := p.iam.post(ctx, "v1/projects/-/serviceAccounts/"+k.Email+method, b.value, request)
	if err != nil {
		return rawToken{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, p.iam.name, err)
	}
	if got, ok := readToken(reply); ok {
		return got, nil
	}
	if reply.Status == http.StatusUnauthorized {
		p.bearers.Drop(func(s subject) bool { return s == k.subject })
	}
	return rawToken{}, p.iamRefusal(reply, k, b)
}

func (s *service) post(ctx context.Context, path string, bearer providers.Secret, request iamRequest) (*upstream.Reply, error) {
	body, _ := json.Marshal(request) // strings and a boolean cannot fail
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url.JoinPath(path).String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	r.Header.Set("Authorization", "Bearer "+bearer.Reveal())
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
