package gcp

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// What a pod chooses is part of a cache key, and so is bounded.
const (
	maxScopes     = 32
	maxScopeBytes = 2048
	maxAudience   = 1024
)

func (p *provider) answerToken(r *http.Request, access *providers.Access, item string, query url.Values) (*providers.Reply, *providers.Refusal) {
	k := keyOf(access)
	var refusal *providers.Refusal
	if item == "token" {
		k.Scopes, refusal = scopesOf(query)
	} else if k.Audience, refusal = audienceOf(query); refusal == nil && k.Email == "" {
		refusal = noIDToken(access, k.Audience)
	}
	if refusal != nil {
		return nil, refusal
	}
	issued, refusal := p.Get(r.Context(), k, &access.Caller)
	if refusal != nil {
		return nil, refusal
	}
	return issued.reply(time.Now()), nil
}

// scopesOf spells a request's scopes as a key has them, so that another order shares the cached token.
func scopesOf(query url.Values) (string, *providers.Refusal) {
	scopes := strings.Fields(strings.ReplaceAll(strings.Join(query["scopes"], " "), ",", " "))
	slices.Sort(scopes)
	scopes = slices.Compact(scopes)
	switch joined := strings.Join(scopes, " "); {
	case len(scopes) > maxScopes || len(joined) > maxScopeBytes:
		return "", badRequest("scopes is over the limit of %d scopes or %d bytes", maxScopes, maxScopeBytes).WithFix("ask for %s alone", defaultScope)
	case slices.ContainsFunc(scopes, func(scope string) bool { return !paths.Visible(scope) }):
		return "", badRequest("a scope has a character that is not visible ASCII")
	case joined == defaultScope:
		return "", nil
	default:
		return strings.Clone(joined), nil // the key must not keep the whole request line
	}
}

func audienceOf(query url.Values) (string, *providers.Refusal) {
	switch audience := query.Get("audience"); {
	case audience == "" || len(query["audience"]) > 1:
		return "", badRequest("an ID token needs one audience").WithFix("add ?audience= and the URL of the service that will check it")
	case len(audience) > maxAudience || !paths.Visible(audience):
		return "", badRequest("audience is over the limit of %d bytes, or has a character that is not visible ASCII", maxAudience)
	default:
		return strings.Clone(audience), nil
	}
}

func noIDToken(access *providers.Access, audience string) *providers.Refusal {
	reason := providers.ReasonNoIdentity
	if audience == gcloudAudience {
		reason = providers.ReasonProbe
	}
	return providers.Refuse(reason, http.StatusNotFound, "Google issues ID tokens only to service accounts, and this pod has via: direct").
		WithFix("write gcp: {serviceAccount: EMAIL} in %s", access.DescribeRule())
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
