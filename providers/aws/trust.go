package aws

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// statement is one statement of a role's trust policy.
type statement struct {
	Effect    string
	Principal map[string]string
	Action    []string
	Condition map[string]map[string]string `json:",omitempty"`
}

func (s statement) String() string {
	text, _ := json.Marshal(s) // strings and maps of them cannot fail
	return string(text)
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
	role, _ := parseRoleARN(s.Role)
	advice := spellingAdvice
	if caller, _ := parseRoleARN(principal); caller.account != role.account {
		advice += fmt.Sprintf("; across accounts, a policy of %s must also allow %s on the role",
			principal, strings.Join(trust.Action, " and "))
	}
	// The metadata service names the node's role without its path.
	return advice + "; add the principal (with its path, if it has one) to the trust policy: " + trustCommand(role, trust)
}

// webIdentityAdvice says what would let the token's subject start the session.
func webIdentityAdvice(s session, claims upstream.Claims) string {
	issuer := strings.TrimPrefix(claims.Issuer, "https://")
	role, _ := parseRoleARN(s.Role)
	trust := statement{
		Effect:    "Allow",
		Principal: map[string]string{"Federated": providerARN(role, claims)},
		Action:    []string{"sts:AssumeRoleWithWebIdentity"},
		Condition: map[string]map[string]string{"StringEquals": {issuer + ":aud": claims.Audience, issuer + ":sub": claims.Subject}},
	}
	return fmt.Sprintf("%s; add the service account to the trust policy: %s", spellingAdvice, trustCommand(role, trust))
}

// issuerAdvice says what would make STS believe the cluster's tokens.
func issuerAdvice(s session, claims upstream.Claims, err error) string {
	role, _ := parseRoleARN(s.Role)
	if strings.Contains(err.Error(), "Incorrect token audience") {
		return fmt.Sprintf("set --aws-token-audience to one that account %s accepts, or add this one: aws iam add-client-id-to-open-id-connect-provider --open-id-connect-provider-arn %s --client-id %s",
			role.account, providers.ShellQuote(providerARN(role, claims)), providers.ShellQuote(claims.Audience))
	}
	return fmt.Sprintf("account %s needs an IAM OIDC provider for the issuer %q, whose current keys must be public: aws iam create-open-id-connect-provider --url %s --client-id-list %s",
		role.account, claims.Issuer, providers.ShellQuote(claims.Issuer), providers.ShellQuote(claims.Audience))
}

func providerARN(role roleARN, claims upstream.Claims) string {
	return iamARN(role.partition, role.account, "oidc-provider/"+strings.TrimPrefix(claims.Issuer, "https://"))
}

// trustCommand adds a statement to a role's trust policy. IAM can only replace
// the whole policy, so the command reads it first.
func trustCommand(role roleARN, trust statement) string {
	return fmt.Sprintf(`aws iam update-assume-role-policy --role-name %[1]s --policy-document "$(aws iam get-role --role-name %[1]s --query Role.AssumeRolePolicyDocument --output json | jq -c %[2]s)"`,
		providers.ShellQuote(role.name), providers.ShellQuote(".Statement |= ([., "+trust.String()+"] | flatten)"))
}
