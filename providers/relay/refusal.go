package relay

import (
	"net/http"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// Render words a refusal as plain text.
func (p *provider) Render(_ *http.Request, refusal *providers.Refusal) *providers.Reply {
	return refusal.TextReply()
}

// relayable returns a request's rebuilt path, unless no grant could open it.
func (p *provider) relayable(r *http.Request) (string, *providers.Refusal) {
	path, plain := rebuild(r.URL.Path)
	switch {
	case paths.Within(path, "/metadata/identity/oauth2"):
		// Azure's SDKs retry a 404 for minutes. To them a 403 with the word
		// "unreachable" means that there is no such service.
		return "", providers.Refuse(providers.ReasonProbe, http.StatusForbidden,
			"managed identity is unreachable: this node is not on Azure, and relayPaths never opens credentials")
	case holdsCredentials(path):
		return "", providers.Refuse(reasonFor(path, providers.ReasonForbiddenPath), http.StatusNotFound,
			"%q could hold the node's own credentials, so relayPaths never opens it", providers.Clip(path))
	case !plain:
		return "", providers.Refuse(reasonFor(path, providers.ReasonBadRequest), http.StatusNotFound,
			"relayPaths cannot open %q: a path has letters, digits and %s only, no segment that ends in a dot, and %d characters at most",
			providers.Clip(path), pathMarks, maxPath)
	case r.Method != http.MethodGet:
		return "", providers.Refuse(reasonFor(path, providers.ReasonBadRequest), http.StatusMethodNotAllowed,
			"relayPaths opens a path to GET only, not to %q", providers.Clip(r.Method))
	case path == "/":
		return "", providers.Refuse(providers.ReasonProbe, http.StatusNotFound, "this node serves only the paths that a rule's relayPaths opens")
	case p.upstream == nil && probed(path):
		return "", p.refuseClosed(path, "the pod's policy rule")
	}
	return path, nil
}

func (p *provider) refuseClosed(path, rule string) *providers.Refusal {
	refusal := providers.Refuse(reasonFor(path, providers.ReasonSensitivePath), http.StatusNotFound, "%s is not relayed to this pod", path)
	if mentions(path, bootWords) {
		refusal.Message += "; it may hold the kubelet's credentials, so only a prefix that names it opens it"
	}
	if p.upstream == nil {
		return refusal.WithFix("if the node has a metadata service, name it with --upstream, and have relayPaths: [%q] in %s", path, rule)
	}
	return refusal.WithFix("add relayPaths: [%q] to %s", path, rule)
}

// reasonFor keeps what every SDK asks for out of Events and alerts.
func reasonFor(path string, otherwise providers.Reason) providers.Reason {
	if probed(path) {
		return providers.ReasonProbe
	}
	return otherwise
}
