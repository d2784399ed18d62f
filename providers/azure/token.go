package azure

import (
	"net/http"
	"strconv"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

// rawToken is a token as Azure handed it over.
type rawToken struct {
	value   providers.Secret
	expires time.Time
	// echoed is the identity that the reply named beside the token.
	echoed ids
}

// token is a cached access token.
type token struct {
	value              providers.Secret
	notBefore, expires time.Time
	// holder is whose Azure said that it is, in the token and beside it.
	holder     ids
	key        tokenKey
	disclosure *providers.Disclosure
	// replies holds this second's reply, by the kind of selector that it echoes.
	replies [selectorKinds]cache.TimedReply
}

// newToken refuses a token that is not of the identity that was asked for.
func newToken(key tokenKey, g rawToken) (*token, *providers.Refusal) {
	holder := readClaims(g.value.Reveal()).holder()
	_, contradiction := holder.compare(&g.echoed)
	for kind, id := range g.echoed {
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
		value:      g.value,
		notBefore:  time.Now(),
		expires:    g.expires,
		holder:     holder,
		key:        key,
		disclosure: &providers.Disclosure{Identity: key.name(), Resource: key.Resource, CredentialID: g.value.Digest()},
	}, nil
}

// reply is rebuilt each second, because Python and the Azure CLI go by
// expires_in alone, and would keep a dead token.
func (t *token) reply(echo selectorKind, now time.Time) *providers.Reply {
	return t.replies[echo].Get(now, func() *providers.Reply { return t.buildReply(echo, now.Unix()) })
}

func (t *token) buildReply(echo selectorKind, second int64) *providers.Reply {
	// Rounded down: the reply may be used until this second ends.
	left := strconv.FormatInt(max(t.expires.Unix()-second-1, 0), 10)
	fields := map[string]string{
		"access_token":   t.value.Reveal(),
		"expires_in":     left,
		"ext_expires_in": left,
		"expires_on":     strconv.FormatInt(t.expires.Unix(), 10),
		"not_before":     strconv.FormatInt(t.notBefore.Unix(), 10),
		"resource":       t.key.Resource,
		"token_type":     "Bearer",
	}
	for _, kind := range [...]selectorKind{byClientID, echo} {
		if kind == t.key.Selector.Kind && kind != byDefault {
			fields[kind.String()] = t.key.Selector.ID
		} else if t.holder[kind] != "" {
			fields[kind.String()] = t.holder[kind]
		}
	}
	reply := jsonReply(http.StatusOK, encodeJSON(fields))
	reply.Disclosure = t.disclosure
	return reply
}
