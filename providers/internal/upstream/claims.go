package upstream

import (
	"cmp"

	"github.com/golang-jwt/jwt/v5"
)

// Claims are the parts of a service account token that a cloud's trust policy names.
type Claims struct {
	Issuer, Subject, Audience string
}

// ReadClaims does not verify the token, because the claims are only quoted in advice.
// If the token cannot be read, the issuer is a placeholder for the user to fill in.
func ReadClaims(token, namespace, serviceAccount, audience string) Claims {
	var read jwt.RegisteredClaims
	_, _, _ = jwt.NewParser(jwt.WithPaddingAllowed()).ParseUnverified(token, &read)
	if len(read.Audience) > 0 {
		audience = read.Audience[0]
	}
	return Claims{
		Issuer:   cmp.Or(read.Issuer, "CLUSTER_ISSUER_URL"),
		Subject:  cmp.Or(read.Subject, "system:serviceaccount:"+namespace+":"+serviceAccount),
		Audience: audience,
	}
}
