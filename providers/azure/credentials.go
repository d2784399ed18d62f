package azure

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	defaultScope = "/.default"
	// tokensPerCaller bounds the tokens that only one pod has asked for. Past it
	// the pod evicts its own, never those of its neighbours.
	tokensPerCaller = 64
	// callsPerIdentity is half of the token calls that may be in flight, so that an
	// identity for which the service hangs delays no other.
	callsPerIdentity = 2
)

// source is an identity, with all that is shown to get its tokens.
type source struct {
	Via      providers.Via
	Selector selector
	// ResourceID, if known, makes a refusal's az command exact.
	ResourceID string
	// Entra grants a token to a service account, so no other may share it.
	Tenant, Namespace, ServiceAccount string
}

// name is the identity as logs and status show it.
func (s *source) name() string {
	if s.Via == providers.ViaNode {
		return "node"
	}
	return s.Selector.ID
}

// tokenKey is every input of one token call.
type tokenKey struct {
	source
	Resource string
	// CompareWith lists, between spaces, client ids that the token may be of.
	CompareWith string
}

func (k tokenKey) Names() (identity, resource string) { return k.name(), k.Resource }

// Identities includes via: node without an id, which may select any of the node's.
func (k tokenKey) Identities() []tokenKey {
	if k.Via == providers.ViaNode {
		return []tokenKey{{source: k.source}, {source: source{Via: k.Via}}}
	}
	return []tokenKey{{source: k.source}}
}

// credentials fetches, caches and renews tokens.
type credentials struct {
	*cache.Store[tokenKey, *token]
	managed *managedIdentities
	entra   *entra
	tenant  string
}

func newCredentials(cfg providers.Config, c clients, meta *metadata) *credentials {
	creds := &credentials{
		managed: &managedIdentities{service: &imds{base: cfg.Upstream, client: c.identity}, metadata: meta, calls: upstream.Semaphore[string]{Slots: callsPerIdentity}},
		entra:   newEntra(cfg, c.entra, meta),
		tenant:  strings.ToLower(cfg.Azure.TenantID),
	}
	creds.Store = cache.NewStore(cfg, creds.granted, codec(cfg), cache.Config[tokenKey, *token]{
		Fetch:          creds.fetch,
		Timeout:        30 * time.Second,
		Wait:           10 * time.Second,
		TransientTTL:   transientTTL,
		Size:           2048,
		PerCaller:      tokensPerCaller,
		CallerRate:     2,
		CallerBurst:    10,
		CallerInFlight: 2 * callsPerIdentity,
	})
	return creds
}

func (c *credentials) tenantOf(identity *providers.AzureIdentity) string {
	if identity.Via == providers.ViaFederated {
		return cmp.Or(identity.TenantID, c.tenant)
	}
	return identity.TenantID
}

// sourceOf says how a granted identity is reached. Only the node's identities
// at large are chosen by the request.
func (c *credentials) sourceOf(caller *providers.Caller, identity *providers.AzureIdentity, asked selector) source {
	names := idsOf(identity)
	s := source{Via: identity.Via, Selector: names.best(), ResourceID: identity.ResourceID}
	switch {
	case s.Via == providers.ViaFederated:
		s.Tenant, s.Namespace, s.ServiceAccount = c.tenantOf(identity), caller.Namespace, caller.ServiceAccount
	case s.Via == providers.ViaNode && s.Selector.Kind == byDefault:
		if s.Selector = asked; asked.Kind != byResourceID {
			s.Selector.ID = strings.ToLower(asked.ID)
		}
	}
	return s
}

func (c *credentials) fetch(ctx context.Context, key tokenKey) (cache.Item[*token], error) {
	var (
		got     rawToken
		issued  *token
		refusal *providers.Refusal
	)
	switch {
	case key.Via == providers.ViaFederated:
		got, refusal = c.entra.token(ctx, key)
	case key.CompareWith != "":
		got, refusal = c.managed.comparedToken(ctx, key)
	default:
		got, refusal = c.managed.token(ctx, key)
	}
	if refusal == nil {
		issued, refusal = newToken(key, got)
	}
	if refusal != nil {
		return cache.Item[*token]{}, refusal
	}
	// Azure may answer a renewal with the same token. Each further attempt then
	// waits for half of what is left.
	return cache.Item[*token]{Value: issued, Expires: got.expires, Renews: cache.HalfLife(got.expires)}, nil
}

// granted prefetches the resources that a caller's rule lists.
func (c *credentials) granted(access *providers.Access) (identities, ahead []tokenKey) {
	for i := range access.Grant.Azure {
		s := c.sourceOf(&access.Caller, &access.Grant.Azure[i], selector{})
		identities = append(identities, tokenKey{source: s})
		for _, resource := range access.Grant.Azure[i].Resources {
			ahead = append(ahead, tokenKey{source: s, Resource: resource})
		}
	}
	return identities, ahead
}
