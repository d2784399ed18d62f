package gcp

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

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

// reply is rebuilt each second, because clients go by expires_in alone.
func (t *token) reply(now time.Time) *providers.Reply {
	return t.latest.Get(now, func() *providers.Reply { return t.buildReply(now.Unix()) })
}

func (t *token) buildReply(second int64) *providers.Reply {
	var reply *providers.Reply
	if t.isID {
		reply = textReply(t.value.Reveal())
	} else {
		reply = jsonReply(struct {
			Token     string `json:"access_token"`
			ExpiresIn int64  `json:"expires_in"`
			Type      string `json:"token_type"`
			// Rounded down, but never to zero, which Go's client takes for a broken reply.
		}{t.value.Reveal(), max(t.expires.Unix()-second-1, 1), "Bearer"})
	}
	reply.Disclosure = t.disclosure
	return reply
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
