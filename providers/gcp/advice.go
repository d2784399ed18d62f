package gcp

import (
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

// stsAdvice adds a fix to a refusal from STS. The fix says how to make the pool accept the token.
func stsAdvice(refusal *providers.Refusal, pool pool, sent upstream.Assertion) *providers.Refusal {
	update, issuer := poolsCommand+" providers update-oidc "+pool.provider, providers.ShellQuote(sent.Issuer)
	switch {
	case refusal.Reason != providers.ReasonCredentialRefused:
		return refusal
	case upstream.Says(refusal, "invalid_target"):
		return refusal.WithFix("correct --gcp-workload-identity-provider, enable the pool and the provider, or create them: "+
			"%[1]s create %[2]s; %[1]s providers create-oidc %[3]s --issuer-uri %[4]s --attribute-mapping google.subject=assertion.sub",
			poolsCommand, pool.name, pool.provider, issuer)
	case upstream.Says(refusal, "unauthorized_client"):
		return refusal.WithFix(`let the service account through the provider's condition: %s --attribute-condition "$(%s providers describe %s --format 'value(attributeCondition)')"%s`,
			update, poolsCommand, pool.provider, providers.ShellQuote(fmt.Sprintf(" || assertion.sub == %q", sent.Subject)))
	case upstream.Says(refusal, "scope"):
		return refusal.WithFix(scopesAdvice)
	case len(sent.Subject) > maxSubject:
		return refusal.WithFix("Google takes a subject of at most %d bytes, and this has %d; shorten the name of the service account or of its namespace", maxSubject, len(sent.Subject))
	case upstream.Says(refusal, "audience"):
		return refusal.WithFix("have the provider take the token's audience (this replaces its list): %s --allowed-audiences %s", update, providers.ShellQuote(sent.Audience))
	case upstream.Says(refusal, "stale", "expired"):
		return refusal.WithFix("check the API server's clock, and that a sidecar's --token-file is kept fresh")
	case upstream.Says(refusal, "issuer") && upstream.Says(refusal, "match"):
		return refusal.WithFix("if the provider is meant for this cluster, give it the cluster's issuer: %s --issuer-uri %s", update, issuer)
	}
	return refusal.WithFix("publish the cluster's current keys at its issuer, which imds-proxy doctor checks, or upload them: "+
		"kubectl get --raw /openid/v1/jwks > jwks.json && %s --issuer-uri %s --jwk-json-path jwks.json", update, issuer)
}

// iamAdvice adds a fix to a refusal from IAM Credentials. The fix says how to let the principal
// impersonate the service account.
func iamAdvice(got *upstream.Result, refusal *providers.Refusal, k key, principal string) *providers.Refusal {
	switch {
	case refusal.Reason != providers.ReasonCredentialRefused:
		return refusal
	case got.Status == http.StatusBadRequest && k.Scopes+k.Audience != "":
		return refusal.WithFix(scopesAdvice)
	case strings.Contains(string(got.Body), "SERVICE_DISABLED"):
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
		account, providers.ShellQuote("principal://iam.googleapis.com/"+principal))
}
