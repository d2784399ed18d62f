package gcp

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	// maxSubject is the most bytes that google.subject holds.
	maxSubject = 127

	poolsCommand = "gcloud iam workload-identity-pools"
	scopesAdvice = "check the scopes or the audience that the pod asks for; a scope is a URL such as " + defaultScope
)

// stsRefusal words a reply of STS that holds no token.
func (p *provider) stsRefusal(reply *upstream.Reply, claims upstream.Claims, sent string) *providers.Refusal {
	var body struct {
		Code        string `json:"error"`
		Description string `json:"error_description"`
	}
	if reply.Transient() || json.Unmarshal(reply.Body, &body) != nil || body.Code == "" {
		return upstream.Unavailable(providers.ReasonCredentialUnavailable, p.sts.name, reply, sent)
	}
	refusal := providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "%s refused %s: %s",
		p.sts.name, claims.Subject, upstream.Excerpt(upstream.Redact(body.Code+": "+body.Description, sent)))
	refusal.Fix = p.pool.advice(body.Code, strings.ToLower(body.Description), claims)
	return refusal
}

// advice says what would make the pool take a token.
func (p pool) advice(code, description string, claims upstream.Claims) string {
	update, issuer := poolsCommand+" providers update-oidc "+p.provider, providers.ShellQuote(claims.Issuer)
	switch {
	case code == "invalid_target":
		return fmt.Sprintf("correct --gcp-workload-identity-provider, enable the pool and the provider, or create them: "+
			"%[1]s create %[2]s; %[1]s providers create-oidc %[3]s --issuer-uri %[4]s --attribute-mapping google.subject=assertion.sub",
			poolsCommand, p.name, p.provider, issuer)
	case code == "unauthorized_client":
		return fmt.Sprintf(`let the service account through the provider's condition: %s --attribute-condition "$(%s providers describe %s --format 'value(attributeCondition)')"%s`,
			update, poolsCommand, p.provider, providers.ShellQuote(fmt.Sprintf(" || assertion.sub == %q", claims.Subject)))
	case code == "invalid_scope" || strings.Contains(description, "scope"):
		return scopesAdvice
	case len(claims.Subject) > maxSubject:
		return fmt.Sprintf("Google takes a subject of at most %d bytes, and this has %d; shorten the name of the service account or of its namespace", maxSubject, len(claims.Subject))
	case strings.Contains(description, "audience"):
		return fmt.Sprintf("have the provider take the token's audience (this replaces its list): %s --allowed-audiences %s", update, providers.ShellQuote(claims.Audience))
	case strings.Contains(description, "stale") || strings.Contains(description, "expired"):
		return "check the API server's clock, and that a sidecar's --token-file is kept fresh"
	case strings.Contains(description, "issuer") && strings.Contains(description, "match"):
		return fmt.Sprintf("if the provider is meant for this cluster, give it the cluster's issuer: %s --issuer-uri %s", update, issuer)
	}
	return fmt.Sprintf("publish the cluster's current keys at its issuer, which imds-proxy doctor checks, or upload them: "+
		"kubectl get --raw /openid/v1/jwks > jwks.json && %s --issuer-uri %s --jwk-json-path jwks.json", update, issuer)
}

// iamRefusal words a reply of IAM Credentials that holds no token.
func (p *provider) iamRefusal(reply *upstream.Reply, k key, federated federatedToken) *providers.Refusal {
	var body struct {
		Error struct{ Status, Message string }
	}
	// After a 401 the next attempt has a new federated token.
	if reply.Transient() || reply.Status == http.StatusUnauthorized || json.Unmarshal(reply.Body, &body) != nil || body.Error.Message == "" {
		return upstream.Unavailable(providers.ReasonCredentialUnavailable, p.iam.name, reply, federated.value.Reveal())
	}
	refusal := providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "%s refused %s a token of %s: %s",
		p.iam.name, federated.claims.Subject, k.Email, upstream.Excerpt(upstream.Redact(body.Error.Status+": "+body.Error.Message, federated.value.Reveal())))
	switch {
	case reply.Status == http.StatusBadRequest && k.Scopes+k.Audience != "":
		return refusal.WithFix(scopesAdvice)
	case strings.Contains(string(reply.Body), "SERVICE_DISABLED"):
		return refusal.WithFix("in the project that the message names: gcloud services enable iamcredentials.googleapis.com")
	}
	account := providers.ShellQuote(k.Email)
	_, domain, _ := strings.Cut(k.Email, "@")
	if project, named := strings.CutSuffix(domain, ".iam.gserviceaccount.com"); named {
		account += " --project " + providers.ShellQuote(project) // gcloud would otherwise look in its current project
	}
	// IAM gives one answer for an account that does not exist and for an account that does not trust the caller.
	return refusal.WithFix("check that the account exists and is enabled; let the pod impersonate it, and allow five minutes: "+
		"gcloud iam service-accounts add-iam-policy-binding %s --role roles/iam.workloadIdentityUser --member %s",
		account, providers.ShellQuote("principal://iam.googleapis.com/"+p.pool.name+"/subject/"+federated.claims.Subject))
}
