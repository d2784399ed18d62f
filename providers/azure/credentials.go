package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

const (
	// tokensPerCaller bounds the tokens that only one pod has asked for. Past the
	// bound the pod evicts its own tokens, never its neighbours'.
	tokensPerCaller = 64
	// callsPerIdentity is half of the token calls that may be in flight, so that an
	// identity for which the service hangs delays no other identity.
	callsPerIdentity = 2
)

// source is an identity, with everything that is sent to Azure to get its tokens.
type source struct {
	Via      providers.Via
	Selector selector
	// ResourceID, if known, makes a refusal's az command exact.
	ResourceID string
	// These are set for a federated identity. Entra grants its token to one service
	// account, so no other service account may share the token.
	Tenant, Namespace, ServiceAccount string
}

// name is the identity as logs and status show it.
func (s *source) name() string {
	if s.Via == providers.ViaNode {
		return "node"
	}
	return s.Selector.ID
}

// tokenKey is every input of one token call. Snapshots hold its fields by name.
type tokenKey struct {
	source
	Resource string
	// CompareWith lists client ids, separated by spaces, for comparedToken.
	CompareWith string
}

func (k tokenKey) Names() (identity, resource string) { return k.name(), k.Resource }

// Identities includes via: node without an id, whose callers may select any identity of the node.
func (k tokenKey) Identities() []tokenKey {
	if k.Via == providers.ViaNode {
		return []tokenKey{{source: k.source}, {source: source{Via: k.Via}}}
	}
	return []tokenKey{{source: k.source}}
}

// granted returns a caller's identities, and the tokens to prefetch: one for each resource that its rule lists.
func (p *provider) granted(access *providers.Access) (identities, ahead []tokenKey) {
	for i := range access.Grant.Azure {
		s := p.sourceOf(&access.Caller, &access.Grant.Azure[i], selector{})
		identities = append(identities, tokenKey{source: s})
		for _, resource := range access.Grant.Azure[i].Resources {
			ahead = append(ahead, tokenKey{source: s, Resource: resource})
		}
	}
	return identities, ahead
}

// sourceOf says how to get tokens of a granted identity. The request's selector goes
// upstream only for via: node without an id, which grants any identity of the node.
func (p *provider) sourceOf(caller *providers.Caller, identity *providers.AzureIdentity, asked selector) source {
	names := idsOf(identity)
	s := source{Via: identity.Via, Selector: names.best(), ResourceID: identity.ResourceID}
	switch {
	case s.Via == providers.ViaFederated:
		s.Tenant, s.Namespace, s.ServiceAccount = p.tenantOf(identity), caller.Namespace, caller.ServiceAccount
	case s.Via == providers.ViaNode && s.Selector.Kind == byDefault:
		if s.Selector = asked; asked.Kind != byResourceID {
			s.Selector.ID = strings.ToLower(asked.ID)
		}
	}
	return s
}

func (p *provider) tenantOf(identity *providers.AzureIdentity) string {
	if identity.Via == providers.ViaFederated {
		return cmp.Or(identity.TenantID, p.defaultTenant)
	}
	return identity.TenantID
}

func (p *provider) fetch(ctx context.Context, key tokenKey) (cache.Item[*token], error) {
	var (
		got     rawToken
		issued  *token
		refusal *providers.Refusal
	)
	switch {
	case key.Via == providers.ViaFederated:
		got, refusal = p.entra.token(ctx, key)
	case key.CompareWith != "":
		got, refusal = p.managed.comparedToken(ctx, key)
	default:
		got, refusal = p.managed.token(ctx, key)
	}
	if refusal == nil {
		issued, refusal = newToken(key, got)
	}
	if refusal != nil {
		return cache.Item[*token]{}, refusal
	}
	// Azure may answer a renewal with the same token. Each further attempt then
	// waits for half of the token's remaining life.
	return cache.Item[*token]{Value: issued, Expires: got.expires, Renews: cache.HalfLife(got.expires)}, nil
}

// rawToken is a token as Azure handed it over.
type rawToken struct {
	value   providers.Secret
	expires time.Time
	// echoed is the identity that Azure's reply named beside the token.
	echoed ids
}

// token is a cached access token.
type token struct {
	value              providers.Secret
	notBefore, expires time.Time
	// holder is the identity that Azure named, in the token's claims or beside the token.
	holder     ids
	key        tokenKey
	disclosure *providers.Disclosure
	// replies holds this second's replies. A reply echoes the request's kind of selector.
	replies [selectorKinds]cache.TimedReply
}

// newToken refuses a token that belongs to another identity than the key names.
func newToken(key tokenKey, raw rawToken) (*token, *providers.Refusal) {
	holder := claimedHolder(raw.value)
	_, contradiction := holder.compare(&raw.echoed)
	for kind, id := range raw.echoed {
		if holder[kind] == "" {
			holder[kind] = id
		}
	}
	asked := key.Selector.ids()
	if _, wrong := asked.compare(&holder); wrong != byDefault || contradiction != byDefault {
		return nil, providers.Refuse(providers.ReasonCredentialRefused, http.StatusBadRequest,
			"Azure returned a token of another identity than the one asked for, so it is withheld").
			WithFix("check that --upstream is the machine's own metadata service, and not another proxy")
	}

	return &token{
		value:      raw.value,
		notBefore:  time.Now(),
		expires:    raw.expires,
		holder:     holder,
		key:        key,
		disclosure: &providers.Disclosure{Identity: key.name(), Resource: key.Resource, CredentialID: raw.value.Digest()},
	}, nil
}

// claimedHolder reads a token's claims. It verifies nothing, since the token comes straight
// from its issuer, and it finds nothing in an opaque or encrypted token.
func claimedHolder(token providers.Secret) ids {
	var claims struct {
		jwt.RegisteredClaims
		AppID      string `json:"appid"`
		Party      string `json:"azp"` // appid, in version 2 tokens
		ObjectID   string `json:"oid"`
		ResourceID string `json:"xms_mirid"`
	}
	_, _, _ = jwt.NewParser(jwt.WithPaddingAllowed()).ParseUnverified(token.Reveal(), &claims)
	return ids{byClientID: cmp.Or(claims.AppID, claims.Party), byObjectID: claims.ObjectID, byResourceID: claims.ResourceID}
}

// savedToken is a token in a snapshot.
type savedToken struct {
	Token              string
	Holder             ids
	NotBefore, Expires time.Time
}

func codec(cfg providers.Config) cache.Codec[tokenKey, *token] {
	return cache.Codec[tokenKey, *token]{
		Settings: []string{
			"azure", "v1", fmt.Sprint(cfg.Upstream), fmt.Sprint(cfg.Azure.AuthorityHost), cfg.Azure.TenantID,
			cfg.Azure.ClientSecretFile, cfg.Azure.ClientCertificateFile,
		},
		Encode: func(t *token) []byte {
			encoded, _ := json.Marshal(savedToken{t.value.Reveal(), t.holder, t.notBefore, t.expires})
			return encoded // nil for an absurd expiry, and Decode then leaves the token out
		},
		Decode: func(key tokenKey, encoded []byte) (*token, bool) {
			var saved savedToken
			if json.Unmarshal(encoded, &saved) != nil || saved.Token == "" {
				return nil, false
			}
			t, refusal := newToken(key, rawToken{value: providers.NewSecret(saved.Token), expires: saved.Expires, echoed: saved.Holder})
			if refusal != nil {
				return nil, false
			}
			t.notBefore = saved.NotBefore
			return t, true
		},
	}
}
