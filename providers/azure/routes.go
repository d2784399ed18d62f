package azure

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const maxApprovalBody = 16 << 10

var noSuchElement = metadataError(http.StatusNotFound, "Not found")

// AnswerAnonymous answers the probes of SDKs, which give up within a second.
func (p *provider) AnswerAnonymous(r *http.Request, _ providers.Peer) (*providers.Reply, *providers.Refusal) {
	return nil, p.refuseProbe(r, paths.Clean(r.URL.Path))
}

// refuseProbe answers an SDK that is looking for this cloud's service or another's.
func (p *provider) refuseProbe(r *http.Request, path string) *providers.Refusal {
	switch {
	case p.isAppService(path):
	case p.federated && !paths.Within(path, identityPath):
		return providers.Refuse(providers.ReasonProbe, http.StatusNotFound,
			"this node is not on Azure, so only tokens are served, and not %q", providers.Clip(path))
	case !paths.Within(path, rootPath):
		return providers.Refuse(providers.ReasonProbe, http.StatusNotFound,
			"this is Azure's metadata service, which has no %q", providers.Clip(path)).
			WithFix("its paths start with /metadata, as in curl %s", providers.ShellURL(r, instancePath+"?api-version="+discoveryVersion))
	case isCertificateProbe(path):
		return providers.Refuse(providers.ReasonProbe, http.StatusNotFound,
			"certificates of managed identities are not served").WithFix("ask %s for a token", tokenPath)
	case strings.EqualFold(path, tokenPath) && !hasMetadataHeader(r) && isProbe(r):
		return headerRequired(r, providers.ReasonProbe)
	}
	return nil
}

func (p *provider) Answer(r *http.Request, peer providers.Peer, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	path := paths.Clean(r.URL.Path)
	if p.isAppService(path) {
		return p.answerAppService(r, access)
	}

	row := classify(r.Method, path)
	if row.path == tokenPath {
		return p.answerToken(r, peer, access)
	}
	if refusal := admit(r.Method, path, row, access); refusal != nil {
		return nil, refusal
	}
	q, refusal := parseQuery(r.URL.RawQuery)
	if refusal != nil {
		return nil, refusal
	}
	call := read{path: row.path}
	if call.text, refusal = q.wantsText(); refusal != nil {
		return nil, refusal
	}
	if validVersion(q.version) {
		call.version = q.version
	}

	switch {
	case paths.Within(path, instancePath):
		call.path = path
		return p.answerInstance(r, access, row, call)
	case row.path == infoPath:
		return p.answerInfo(r, access)
	case row.path == versionsPath:
		call = read{path: versionsPath}
	case row.path == attestedPath:
		call.nonce, call.serial, refusal = q.nonce, p.metadata.serial.Add(1), q.checkNonce()
	case row.method == http.MethodPost:
		call.serial = p.metadata.serial.Add(1)
		call.body, refusal = readApproval(r.Body)
	case row == &unlisted:
		call.path = rootPath + path[len(rootPath):]
	}
	if refusal != nil {
		return nil, refusal
	}
	result, refusal := p.metadata.get(r.Context(), call, &access.Caller)
	return result.reply, refusal
}

// isCertificateProbe matches the paths by which MSAL looks for its second
// protocol. Any status but 404 would announce it, or be retried.
func isCertificateProbe(clean string) bool {
	return paths.Within(clean, "/metadata/identity/getplatformmetadata") || paths.Within(clean, "/metadata/identity/issuecredential")
}

// admit applies the path table.
func admit(method, path string, row *entry, access *providers.Access) *providers.Refusal {
	switch {
	case !plainPath(path):
		return badRequest("the path %q has characters that no metadata path has", providers.Clip(path))
	case row.class == paths.Never:
		return providers.Refuse(providers.ReasonForbiddenPath, http.StatusNotFound,
			"%q is never served, since it could hold the node's own credentials", providers.Clip(path))
	case row.method != method:
		return wrongMethod(method, path, row.method)
	case row.class == paths.Sensitive && !opens(&access.Grant, row.group, path):
		return sensitivePath(access, method, path, row)
	}
	return nil
}

func (p *provider) answerInstance(r *http.Request, access *providers.Access, row *entry, call read) (*providers.Reply, *providers.Refusal) {
	result, refusal := p.metadata.instance(r.Context(), call.version, row.class == paths.Static, &access.Caller)
	if result.document == nil {
		return result.reply, refusal
	}
	found := result.document.find(call.path)
	switch {
	case found == nil:
		return noSuchElement, nil
	case found.open == 0 && !call.text:
		return nil, badRequest("%s is a single value, which has no JSON form", found.path).WithFix("add format=text to the query")
	}
	return result.document.reply(view{element: found, text: call.text, closed: closedTo(&access.Grant)}), nil
}

// answerInfo gives the tenant of the caller's default identity.
func (p *provider) answerInfo(r *http.Request, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	identity, refusal := choose(access, selector{})
	if refusal != nil {
		return nil, refusal
	}
	tenant := p.credentials.tenantOf(identity)
	if tenant == "" && identity.Via == providers.ViaFederated {
		return nil, noTenant()
	}
	if tenant == "" {
		// A managed identity is in its machine's tenant.
		result, refusal := p.metadata.get(r.Context(), read{path: infoPath, version: tokenVersion}, &access.Caller)
		return result.reply, refusal
	}
	return jsonReply(http.StatusOK, encodeJSON(map[string]string{"tenantId": tenant})), nil
}

// readApproval rebuilds the body that approves scheduled events.
func readApproval(body io.Reader) (string, *providers.Refusal) {
	text, err := io.ReadAll(io.LimitReader(body, maxApprovalBody+1))
	if len(text) > maxApprovalBody {
		return "", providers.Refuse(providers.ReasonLimit, http.StatusRequestEntityTooLarge, "the body is over the limit of %d bytes", maxApprovalBody)
	}
	var approval struct {
		StartRequests []struct {
			EventID string `json:"EventId"`
		}
	}
	valid := err == nil && json.Unmarshal(text, &approval) == nil && len(approval.StartRequests) > 0
	for _, start := range approval.StartRequests {
		valid = valid && strings.TrimSpace(start.EventID) != ""
	}
	if !valid {
		return "", badRequest("the body names no event to approve").WithFix(`send {"StartRequests":[{"EventId":"ID"}]}`)
	}
	return string(encodeJSON(approval)), nil
}
