package aws

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/aws/smithy-go"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// stsRefusal makes the refusal for a failed call to STS. trustAdvice is the fix if STS does not
// trust the caller. STS quotes requests in some of its errors, so the call's secrets are left out.
func stsRefusal(err error, got *upstream.Result, n *node, trustAdvice string, secrets ...string) *providers.Refusal {
	failure, ok := errors.AsType[smithy.APIError](err)
	if !ok || failure.ErrorCode() == "UnknownError" {
		got.Err = cmp.Or(got.Err, err)
		return got.Unavailable(secrets...)
	}
	code := failure.ErrorCode()
	cause := upstream.Excerpt(code+": "+failure.ErrorMessage(), secrets...)
	refusal := upstream.Refused("STS refused the role: %s", cause)
	switch {
	case slices.Contains([]string{"AccessDenied", "AccessDeniedException", "InvalidIdentityToken", "IDPRejectedClaim"}, code):
		return refusal.WithFix("%s", trustAdvice)
	case code == "RegionDisabledException":
		return refusal.WithFix("activate STS for %s in the IAM settings of the role's account, or set --aws-sts-endpoint", n.stsRegion)
	case code == "MalformedPolicyDocument", code == "PackedPolicyTooLarge":
		return refusal.WithFix("check that each of the rule's policyArns exists in the role's account; if they are too large, list fewer or turn sessionTags off")
	case code == "ValidationError":
		return refusal.WithFix("correct the value that STS names, in the pod's rule or annotation")
	case upstream.Says(refusal, "scoped to a valid region"):
		return refusal.WithFix("the call was signed for %s; set --aws-region to the region of %s", n.stsRegion, n.CredentialService)
	}

	refusal = upstream.Unavailable("STS answered %s", cause)
	refusal.RetryAfter = upstream.RetryAfter(got.Header)
	if code == "RequestExpired" || upstream.Says(refusal, "signature expired", "not yet current") {
		refusal.Fix = "check the node's clock"
	} else if code == "SignatureDoesNotMatch" {
		refusal.Fix = "check that nothing on the way to " + n.CredentialService + " changes the request or its Host header"
	}
	return refusal
}

func errorCode(err error) string {
	if failure, ok := errors.AsType[smithy.APIError](err); ok {
		return failure.ErrorCode()
	}
	return ""
}

// statement is one statement of a role's trust policy.
type statement struct {
	Effect    string
	Principal map[string]string
	Action    []string
	Condition map[string]map[string]string `json:",omitempty"`
}

// STS gives the same answer whether a role is absent or does not trust the caller.
const spellingAdvice = "check that the role exists and is spelt so, path included"

// assumeRoleAdvice says what would let principal start the session.
func assumeRoleAdvice(s session, principal string) string {
	trust := statement{Effect: "Allow", Principal: map[string]string{"AWS": principal}, Action: []string{"sts:AssumeRole"}}
	if s.hasTags() {
		trust.Action = append(trust.Action, "sts:TagSession")
	}
	if s.ExternalID != "" {
		trust.Condition = map[string]map[string]string{"StringEquals": {"sts:ExternalId": "THE-CONFIGURED-EXTERNAL-ID"}}
	}
	role, advice := parseRoleARN(s.Role), spellingAdvice
	if parseRoleARN(principal).account != role.account {
		advice += fmt.Sprintf("; across accounts, a policy of %s must also allow %s on the role", principal, strings.Join(trust.Action, " and "))
	}
	// The metadata service names the node's role without its path.
	return advice + "; add the principal (with its path, if it has one) to the trust policy: " + trustCommand(role, trust)
}

// webIdentityAdvice says what would make STS accept the token, after it failed with err.
func webIdentityAdvice(s session, sent upstream.Assertion, err error) string {
	role, issuer := parseRoleARN(s.Role), strings.TrimPrefix(sent.Issuer, "https://")
	oidcProvider := iamARN(role.partition, role.account, "oidc-provider/"+issuer)
	switch {
	case strings.Contains(err.Error(), "Incorrect token audience"):
		return fmt.Sprintf("set --aws-token-audience to an audience that account %s accepts, or add the current audience: aws iam add-client-id-to-open-id-connect-provider --open-id-connect-provider-arn %s --client-id %s",
			role.account, providers.ShellQuote(oidcProvider), providers.ShellQuote(sent.Audience))
	case !strings.HasPrefix(errorCode(err), "AccessDenied"):
		return fmt.Sprintf("account %s needs an IAM OIDC provider for the issuer %q, whose current keys must be public: aws iam create-open-id-connect-provider --url %s --client-id-list %s",
			role.account, sent.Issuer, providers.ShellQuote(sent.Issuer), providers.ShellQuote(sent.Audience))
	}
	return spellingAdvice + "; add the service account to the trust policy: " + trustCommand(role, statement{
		Effect:    "Allow",
		Principal: map[string]string{"Federated": oidcProvider},
		Action:    []string{"sts:AssumeRoleWithWebIdentity"},
		Condition: map[string]map[string]string{"StringEquals": {issuer + ":aud": sent.Audience, issuer + ":sub": sent.Subject}},
	})
}

// trustCommand adds a statement to a role's trust policy. IAM can only replace
// the whole policy, so the command reads it first.
func trustCommand(role roleARN, trust statement) string {
	return fmt.Sprintf(`aws iam update-assume-role-policy --role-name %[1]s --policy-document "$(aws iam get-role --role-name %[1]s --query Role.AssumeRolePolicyDocument --output json | jq -c %[2]s)"`,
		providers.ShellQuote(role.name), providers.ShellQuote(".Statement |= ([., "+string(providers.EncodeJSON(trust))+"] | flatten)"))
}
