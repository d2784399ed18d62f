package gcp

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

const (
	defaultScope = "https://www.googleapis.com/auth/cloud-platform"
	// tokenWait is how long a request waits for a token. Node's client gives up for
	// good after three seconds without a reply, but it asks again after a 503.
	tokenWait = 2500 * time.Millisecond
	// tokensPerCaller bounds the tokens that only one pod has asked for. Past the
	// bound the pod evicts its own tokens, never its neighbours'.
	tokensPerCaller = 64
)

// subject is the Kubernetes service account whose token is exchanged. In a sidecar it is empty.
type subject struct{ Namespace, ServiceAccount string }

// key is every input of the calls for one token. Snapshots hold its fields by name.
type key struct {
	subject
	// Email is the service account to impersonate. It is empty for direct access.
	Email string
	// Scopes are sorted and separated by spaces. They are empty for defaultScope alone.
	Scopes string
	// Audience is set for an ID token.
	Audience string
}

func keyOf(access *providers.Access) key {
	return key{subject: subject{access.Caller.Namespace, access.Caller.ServiceAccount}, Email: access.Grant.GCP.ServiceAccount}
}

// Names has no resource for the default token, which no pod chose.
func (k key) Names() (identity, resource string) {
	identity, resource = cmp.Or(k.Email, string(providers.ViaDirect)), k.Scopes
	if k.Email == "" && k.Namespace != "" {
		identity = "system:serviceaccount:" + k.Namespace + ":" + k.ServiceAccount
	}
	if k.Audience != "" {
		resource = "audience " + k.Audience
	}
	return identity, resource
}

// Identities returns a key that no token has. If it were the default token's key, the
// store would take that token for the identity's only token, and report no others.
func (k key) Identities() []key { return []key{{subject: k.subject, Email: k.Email, Scopes: " "}} }

func granted(access *providers.Access) (identities, ahead []key) {
	if access.Grant.GCP == nil {
		return nil, nil
	}
	k := keyOf(access)
	return k.Identities(), []key{k}
}

func (p *provider) fetch(ctx context.Context, k key) (cache.Item[*token], error) {
	obtain := p.impersonate
	if k.Email == "" {
		obtain = p.direct
	}
	got, refusal := obtain(ctx, k)
	if refusal != nil {
		return cache.Item[*token]{}, refusal
	}
	return cache.Item[*token]{Value: newToken(k, got), Expires: got.expires, Renews: cache.HalfLife(got.expires)}, nil
}

// Forget drops the federated tokens too, so that STS is asked again as well as IAM Credentials.
func (p *provider) Forget(identity string) int {
	p.federatedTokens.Drop(func(subject) bool { return true })
	return p.Store.Forget(identity)
}

// rawToken is a token as Google handed it over.
type rawToken struct {
	value   providers.Secret
	expires time.Time
}

// token is a cached access token or ID token.
type token struct {
	rawToken
	isID       bool
	disclosure *providers.Disclosure
	latest     cache.TimedReply
}

func newToken(k key, raw rawToken) *token {
	identity, resource := k.Names()
	return &token{
		rawToken: raw, isID: k.Audience != "",
		disclosure: &providers.Disclosure{Identity: identity, Resource: cmp.Or(resource, defaultScope), CredentialID: raw.value.Digest()},
	}
}

// savedToken is a token in a snapshot.
type savedToken struct {
	Token   string
	Expires time.Time
}

func (p *provider) codec() cache.Codec[key, *token] {
	return cache.Codec[key, *token]{
		Settings: []string{"gcp", "v1", p.pool.provider, p.sts.url.String(), p.iam.url.String()},
		Encode: func(t *token) []byte {
			encoded, _ := json.Marshal(savedToken{t.value.Reveal(), t.expires})
			return encoded // nil for an absurd expiry, and Decode then leaves the token out
		},
		Decode: func(k key, encoded []byte) (*token, bool) {
			var saved savedToken
			if json.Unmarshal(encoded, &saved) != nil || saved.Token == "" {
				return nil, false
			}
			return newToken(k, rawToken{providers.NewSecret(saved.Token), saved.Expires}), true
		},
	}
}
