package aws

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// Owns reports whether a federated AWS serves the request. EC2's other paths stay with the home
// cloud, since OpenStack has them too.
func (p *provider) Owns(r *http.Request) bool {
	t := resolve(r.URL.Path)
	if t.upstream == "/" {
		return isMalformed(sessionToken(r)) // fluent-bit's probe; see AnswerAnonymous
	}
	return t.name == tokenPath || t.class == paths.Identity || p.servesRegion(t)
}

// AnswerAnonymous issues session tokens, and refuses the requests that no grant could allow.
func (p *provider) AnswerAnonymous(r *http.Request, peer providers.Peer) (*providers.Reply, *providers.Refusal) {
	t := resolve(r.URL.Path)
	if t.name == tokenPath && r.Method == http.MethodPut {
		return p.issueToken(r, peer)
	}
	refusal := refuseForAnyCaller(r, t)
	// A bad token gets 401 in place of any other refusal, even where no token is needed. fluent-bit
	// sends a malformed token to "/", and on any other status it never uses tokens.
	if refusal != nil || isMalformed(sessionToken(r)) {
		return nil, cmp.Or(p.checkToken(r, peer), refusal)
	}
	return nil, nil
}

// Answer serves a known caller: its own role under iam/, and elsewhere the node's metadata.
func (p *provider) Answer(r *http.Request, peer providers.Peer, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	if refusal := p.checkToken(r, peer); refusal != nil {
		return nil, refusal
	}
	switch t := resolve(r.URL.Path); {
	case !readable(t, &access.Grant):
		return nil, refusePath(r, t, access)
	case t.class != paths.Identity:
		return p.answerMetadata(r.Context(), t, access)
	case t.name != iamDir && t.name != iamInfo && sessionToken(r) == "" && !access.Grant.Tokenless:
		return nil, refuseTokenless(r, t, access)
	default:
		return p.answerIdentity(r.Context(), t, access)
	}
}

// answerIdentity answers the paths under iam/ for a caller that has a role.
func (p *provider) answerIdentity(ctx context.Context, t target, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	role, asNode := access.Grant.AWS.Role, access.Grant.AWS.Via == providers.ViaNode
	switch {
	case t.name == iamDir:
		return textReply("info\nsecurity-credentials/"), nil
	case t.name == iamInfo && asNode:
		return p.metadata(ctx, t, &access.Caller)
	case t.name == iamInfo:
		return infoReply(role), nil
	}

	var c *credential
	var refusal *providers.Refusal
	if asNode { // the name of the node's role comes with its credentials
		if c, refusal = p.Get(ctx, sessionOf(access), &access.Caller); refusal != nil {
			return nil, refusal
		}
		role = c.Role
	}
	switch {
	case t.listing:
		return textReply(roleName(role)), nil // no newline, because SDKs paste it into a URL
	case !namesRole(t.role, role):
		return nil, refuseOtherRole(t, access, role)
	case !asNode:
		if c, refusal = p.Get(ctx, sessionOf(access), &access.Caller); refusal != nil {
			return nil, refusal
		}
	}
	if strings.HasPrefix(t.name, extendedDir) {
		return c.extended, nil
	}
	return c.plain, nil
}
