package kube

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/golang-jwt/jwt/v5"
	"k8s.io/client-go/rest"

	"github.com/imds-proxy/imds-proxy/providers"
)

// AcceptedAudiences returns the audiences that the API server itself accepts. A token
// for such an audience would let the node, and the cloud that receives the token,
// call the API server as the pod.
//
// In a pod, the client's own token lists the server's audiences. With other credentials,
// the client mints a token for each audience, bound to pod, and tries it.
func (c *Client) AcceptedAudiences(ctx context.Context, audiences []string, pod providers.Caller) (accepted []string, err error) {
	if own := c.ownAudiences(); len(own) > 0 {
		return slices.DeleteFunc(slices.Clone(audiences), func(a string) bool { return !slices.Contains(own, a) }), nil
	}
	switch acceptsAnything, err := c.authenticates(ctx, "not-a-token"); {
	case err != nil:
		return nil, err
	case acceptsAnything:
		return nil, errors.New("the API server, or a proxy before it, does not refuse a token that is not valid")
	case pod.Pod == "":
		return nil, errors.New("this client has no service account token, and the node no pod to mint one for")
	}
	for _, audience := range audiences {
		token, err := c.Token(ctx, pod, audience, ShortestToken)
		if err != nil {
			return accepted, err
		}
		switch valid, err := c.authenticates(ctx, token); {
		case err != nil:
			return accepted, err
		case valid:
			accepted = append(accepted, audience)
		}
	}
	return accepted, nil
}

// ownAudiences is empty unless the client has a bound service account token.
func (c *Client) ownAudiences() []string {
	token := c.settings.BearerToken
	if text, err := os.ReadFile(c.settings.BearerTokenFile); err == nil {
		token = strings.TrimSpace(string(text))
	}
	var claims jwt.RegisteredClaims
	if _, _, err := jwt.NewParser().ParseUnverified(token, &claims); err != nil || !strings.HasPrefix(claims.Subject, "system:serviceaccount:") {
		return nil
	}
	return claims.Audience
}

// authenticates reports whether the server accepts a token, sent without the client's own credentials.
func (c *Client) authenticates(ctx context.Context, token string) (bool, error) {
	settings := rest.AnonymousClientConfig(c.settings)
	settings.BearerToken = token
	client, err := rest.UnversionedRESTClientFor(settings)
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var status int
	err = client.Get().AbsPath("/version").MaxRetries(0).Do(ctx).StatusCode(&status).Error()
	switch status {
	case http.StatusUnauthorized:
		return false, nil
	case http.StatusOK, http.StatusForbidden:
		return true, nil
	}
	return false, fmt.Errorf("try a token at the API server: %w", err)
}
