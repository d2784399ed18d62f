package aws

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// The headers of IMDSv2, in canonical form.
const (
	tokenHeader = "X-Aws-Ec2-Metadata-Token"
	ttlHeader   = "X-Aws-Ec2-Metadata-Token-Ttl-Seconds"
)

const maxTokenSeconds = 21600

// AnswerAnonymous issues session tokens, and refuses what no caller is served.
func (p *provider) AnswerAnonymous(r *http.Request, peer providers.Peer) (*providers.Reply, *providers.Refusal) {
	t, fault := p.table.resolve(r.URL.Path)
	if t.name == tokenPath && r.Method == http.MethodPut {
		return p.issueToken(r, peer)
	}
	refusal := refuseAtSight(r, t, fault)
	if p.cfg.Federated && !p.Owns(r) {
		refusal = refuseMachine(r, t)
	}
	// A bad token is 401 even where none is needed: fluent-bit sends one to "/",
	// and on any other status never uses tokens.
	if token := r.Header.Get(tokenHeader); token != "" && (refusal != nil || len(token) != tokenChars) {
		if err := p.tokens.check(token, peer.ID(), time.Now()); err != nil {
			return nil, refuseToken(r, err)
		}
	}
	return nil, refusal
}

// Answer serves one request of a pod.
func (p *provider) Answer(r *http.Request, peer providers.Peer, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	token := r.Header.Get(tokenHeader)
	if token != "" {
		if err := p.tokens.check(token, peer.ID(), time.Now()); err != nil {
			return nil, refuseToken(r, err)
		}
	}
	t, _ := p.table.resolve(r.URL.Path)
	switch {
	case !p.table.readable(t, &access.Grant):
		return nil, refusePath(r, t, access)
	case t.class != paths.Identity:
		return p.relay(r.Context(), t, access)
	case t.name != iamDir && t.name != iamInfo && token == "" && !access.Grant.Tokenless:
		return nil, refuseTokenless(r, t, access)
	}
	return p.identity(r.Context(), t, access)
}

// issueToken waits for nothing: a token shows that its holder can send a PUT,
// never who it is.
func (p *provider) issueToken(r *http.Request, peer providers.Peer) (*providers.Reply, *providers.Refusal) {
	if version, _ := paths.Next(r.URL.Path); !strings.EqualFold(version, "latest") {
		return nil, providers.Refuse(providers.ReasonBadRequest, http.StatusForbidden, "tokens are issued under /latest only").
			WithFix("get one with %s", tokenCommand(r))
	}
	if providers.IsForwarded(r, peer) {
		return nil, providers.Refuse(providers.ReasonBadRequest, http.StatusForbidden,
			"X-Forwarded-For names another address, and as on EC2 a forwarded request gets no token").
			WithFix("send the request from the pod itself, not through a reverse proxy")
	}
	ttl := r.Header.Get(ttlHeader)
	seconds, err := strconv.Atoi(ttl)
	if err != nil || seconds < 1 || seconds > maxTokenSeconds {
		return nil, providers.Refuse(providers.ReasonBadRequest, http.StatusBadRequest,
			"the header X-aws-ec2-metadata-token-ttl-seconds must be a number from 1 to %d, not %.40q", maxTokenSeconds, ttl).
			WithFix("get a token with %s", tokenCommand(r))
	}
	reply := textReply(http.StatusOK, p.tokens.issue(peer.ID(), time.Now().Add(time.Duration(seconds)*time.Second)))
	reply.Header[ttlHeader] = []string{strconv.Itoa(seconds)} // Go and Rust reject a token without it
	return reply, nil
}

// relay answers from the metadata service, with only what the caller may read.
func (p *provider) relay(ctx context.Context, t target, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	reply, refusal := p.metadata(ctx, t, &access.Caller)
	if refusal != nil || !t.listing || reply.Status != http.StatusOK {
		return reply, refusal
	}
	filtered := *reply
	filtered.Body = p.table.filterListing(t, reply.Body, &access.Grant)
	return &filtered, nil
}

// identity answers the paths under iam/ for a caller that has a role.
func (p *provider) identity(ctx context.Context, t target, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	role, asNode := access.Grant.AWS.Role, access.Grant.AWS.Via == providers.ViaNode
	switch {
	case t.name == iamDir:
		return p.text("info\nsecurity-credentials/"), nil
	case t.name == iamInfo && asNode:
		return p.metadata(ctx, t, &access.Caller)
	case t.name == iamInfo:
		return infoReply(role), nil
	}

	var c *credential
	var refusal *providers.Refusal
	if asNode { // only its credentials say what the node's role is called
		if c, refusal = p.Get(ctx, sessionOf(access), &access.Caller); refusal != nil {
			return nil, refusal
		}
		role = c.role
	}
	switch {
	case t.listing:
		return p.text(roleName(role)), nil // no newline: SDKs paste it into a URL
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

func (p *provider) text(body string) *providers.Reply {
	return &providers.Reply{Status: http.StatusOK, Header: p.textHeader, Body: []byte(body)}
}
