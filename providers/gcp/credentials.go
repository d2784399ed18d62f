package gcp

import (
	"cmp"
	"context"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

const (
	defaultScope = "https://www.googleapis.com/auth/cloud-platform"
	// longestHold is under the three seconds after which Node's client gives up for
	// good. It does ask again after a 503.
	longestHold = 2500 * time.Millisecond
	// tokensPerCaller bounds the tokens that only one pod has asked for. Past it
	// the pod evicts its own, never those of its neighbours.
	tokensPerCaller = 64
)

// subject is the Kubernetes service account whose token is exchanged. A sidecar's is empty.
type subject struct{ Namespace, ServiceAccount string }

// key is every input of the calls for one token.
type key struct {
	subject
	// Email is the service account to impersonate. It is empty for direct access.
	Email string
	// Scopes are sorted, between spaces, and empty for the default one.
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

// Identities gives a key that no token has. Were it the default token's, the store
// would take that for the identity's only one, and report no other.
func (k key) Identities() []key { return []key{{subject: k.subject, Email: k.Email, Scopes: " "}} }

func granted(access *providers.Access) (identities, ahead []key) {
	if access.Grant.GCP == nil {
		return nil, nil
	}
	k := keyOf(access)
	return k.Identities(), []key{k}
}

func (p *provider) makeCaches() {
	p.bearers = cache.New(cache.Config[subject, bearer]{Fetch: p.fetchBearer, Size: 512})
	p.Store = cache.NewStore(p.cfg, granted, p.codec(), cache.Config[key, *token]{
		Fetch:          p.fetch,
		Timeout:        30 * time.Second,
		Wait:           longestHold,
		Size:           1024,
		PerCaller:      tokensPerCaller,
		CallerRate:     2,
		CallerBurst:    10,
		CallerInFlight: 4,
	})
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

// Forget drops the federated tokens too, so that the pool is asked again as well as IAM.
func (p *provider) Forget(identity string) int {
	p.bearers.Drop(func(subject) bool { return true })
	return p.Store.Forget(identity)
}
