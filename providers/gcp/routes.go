package gcp

import (
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const (
	root         = "/computeMetadata"
	v1           = root + "/v1"
	accountsPath = v1 + "/instance/service-accounts"

	// gcloudAudience is that of an ID token which gcloud always asks for, and can do without.
	gcloudAudience = "32555940559.apps.googleusercontent.com"
)

// Owns takes / only from Google's clients. Go's looks for the server without the header.
func (p *provider) Owns(r *http.Request) bool {
	path := paths.Clean(r.URL.Path)
	if path == "/" {
		return hasFlavor(r) || strings.HasPrefix(r.UserAgent(), "gcloud-golang/")
	}
	return paths.Within(path, root)
}

func hasFlavor(r *http.Request) bool { return r.Header.Get(flavorHeader) == flavor }

// cutAccount splits a clean path under service-accounts. The item is empty for the
// account's directory, and the account for any other path.
func cutAccount(path string) (account, item string) {
	if rest, found := strings.CutPrefix(path, accountsPath+"/"); found {
		account, item, _ = strings.Cut(rest, "/")
	}
	return account, item
}

// AnswerAnonymous answers nothing, since only a pod with an identity on Google may see a sign of it.
func (p *provider) AnswerAnonymous(*http.Request, providers.Peer) (*providers.Reply, *providers.Refusal) {
	return nil, nil
}

func (p *provider) Answer(r *http.Request, peer providers.Peer, access *providers.Access) (*providers.Reply, *providers.Refusal) {
	path := paths.Clean(r.URL.Path)
	account, item := cutAccount(path)
	if account == "" && path != accountsPath {
		return p.answerProject(r, peer, path)
	}

	query, refusal := admit(r, peer)
	identity := access.Grant.GCP
	switch {
	case refusal != nil:
		return nil, refusal
	case identity == nil:
		return nil, noIdentity(access)
	case account == "":
		return answerValue(r, query, directory("default/", p.email(identity)+"/"))
	case account != "default" && !strings.EqualFold(account, p.email(identity)):
		return nil, providers.Refuse(providers.ReasonOtherIdentity, http.StatusNotFound,
			"the request is for the service account %q, and this pod's is %s", providers.Clip(account), p.email(identity)).
			WithFix("ask for default, or change gcp in %s", access.DescribeRule())
	case item == "token" || item == "identity":
		return p.answerToken(r, access, item, query)
	}
	return p.answerAccount(r, query, identity, item)
}

// admit applies the server's guard against requests that an application was tricked
// into making. Every client sends the header, so no grant lifts it.
func admit(r *http.Request, peer providers.Peer) (url.Values, *providers.Refusal) {
	switch {
	case !hasFlavor(r):
		return nil, providers.Refuse(providers.ReasonTokenRequired, http.StatusForbidden, "the header Metadata-Flavor: Google is missing").
			WithFix("send it, as in: curl -H 'Metadata-Flavor: Google' %s", providers.ShellURL(r, accountsPath+"/default/email"))
	case providers.IsForwarded(r, peer):
		return nil, providers.Refuse(providers.ReasonTokenRequired, http.StatusForbidden,
			"the request has X-Forwarded-For, so the pod may be relaying it for somebody else").
			WithFix("send it directly; if the pod uses an HTTP proxy, add 169.254.169.254 and metadata.google.internal to NO_PROXY")
	case r.Method != http.MethodGet:
		return nil, providers.Refuse(providers.ReasonBadRequest, http.StatusMethodNotAllowed, "the method is %q, and only GET is served", providers.Clip(r.Method))
	}
	return parseQuery(r.URL.RawQuery)
}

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

func noIdentity(access *providers.Access) *providers.Refusal {
	if access.Grant.NoIdentity != nil {
		return access.Grant.NoIdentity
	}
	return providers.Refuse(providers.ReasonNoIdentity, http.StatusNotFound, "%s has no identity on Google", access.Caller).
		WithFix("add gcp: {serviceAccount: EMAIL} to %s", access.DescribeRule())
}

func noIDToken(access *providers.Access, audience string) *providers.Refusal {
	reason := providers.ReasonNoIdentity
	if audience == gcloudAudience {
		reason = providers.ReasonProbe
	}
	return providers.Refuse(reason, http.StatusNotFound, "Google issues ID tokens only to service accounts, and this pod has via: direct").
		WithFix("write gcp: {serviceAccount: EMAIL} in %s", access.DescribeRule())
}
