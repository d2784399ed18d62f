package upstream

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Assertion is a service account token that a token service takes in exchange for a
// credential. The other fields are the claims that the cloud's trust must name.
type Assertion struct {
	Token                     providers.Secret
	Issuer, Subject, Audience string
}

// Mint gets a service account's token. A lifetime of zero asks for the shortest.
func Mint(ctx context.Context, tokens providers.TokenSource, namespace, serviceAccount, audience string, lifetime time.Duration) (Assertion, error) {
	if tokens == nil {
		return Assertion{}, Refused("the identity needs a service account token, and this caller has no service account").
			WithFix("use --callers kubernetes, or a sidecar with --token-file; on the cloud's own machines, via: assume-role and via: managed-identity need no token")
	}
	token, err := tokens.Token(ctx, namespace, serviceAccount, audience, lifetime)
	if err != nil {
		return Assertion{}, fmt.Errorf("getting a service account token: %w", err)
	}
	// The token is not verified, because its claims are only quoted in advice. If it
	// cannot be read, the issuer is a placeholder for the user to fill in.
	var claims jwt.RegisteredClaims
	_, _, _ = jwt.NewParser(jwt.WithPaddingAllowed()).ParseUnverified(token, &claims)
	if len(claims.Audience) > 0 {
		audience = claims.Audience[0]
	}
	return Assertion{
		Token:    providers.NewSecret(token),
		Issuer:   cmp.Or(claims.Issuer, "CLUSTER_ISSUER_URL"),
		Subject:  cmp.Or(claims.Subject, "system:serviceaccount:"+namespace+":"+serviceAccount),
		Audience: audience,
	}, nil
}
