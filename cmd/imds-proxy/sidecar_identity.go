package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// identityFlags describe a sidecar's identity, in place of a policy file.
type identityFlags struct {
	awsRole, gcpAccount            string
	azureClientIDs, azureResources []string
}

// loadIdentity returns the sidecar's policy and its cloud. The cloud is that of --provider,
// or else the only cloud in which the pod has an identity.
func (f *sidecarFlags) loadIdentity() (*policy.Policy, providers.CloudName, error) {
	rules, err := f.loadPolicy()
	if err != nil {
		return nil, "", err
	}
	rule, matches := rules.RuleOf(daemon.SidecarCaller)
	switch cloud := providers.CloudName(f.provider); {
	case !matches:
		return nil, "", fmt.Errorf("no rule of the policy matches a sidecar's only caller; give a rule match: {cidrs: [%s]}", daemon.SidecarCaller.Addr)
	case cloud == auto && len(rule.Clouds()) == 1:
		return rules, rule.Clouds()[0], nil
	case cloud == auto:
		return nil, "", errors.New("the identity does not show which cloud this is; set --provider")
	case f.cfg.PolicyFile == "" && !slices.Contains(rule.Clouds(), cloud):
		return nil, "", fmt.Errorf("--provider is %s, and the identity is on another cloud", cloud)
	default:
		return rules, cloud, nil
	}
}

// loadPolicy loads --policy, or else makes a policy of one rule from the identity's flags.
func (f *sidecarFlags) loadPolicy() (*policy.Policy, error) {
	rule := f.identity.rule(f.credentialFiles() > 0)
	switch hasFlags := len(rule.Clouds()) > 0; {
	case f.cfg.PolicyFile != "" && (hasFlags || len(f.identity.azureResources) > 0):
		return nil, errors.New("--policy is set beside flags that describe an identity; give the identity in one place")
	case f.cfg.PolicyFile != "":
		return policy.Load(f.cfg.PolicyFile)
	case !hasFlags:
		return nil, errors.New("no identity is given; use --aws-role, --azure-client-id, --gcp-service-account or --policy")
	}
	// The rule is written out and parsed, so that flags are checked as a file would be.
	text, err := policy.Document{Version: policy.Version, Rules: []policy.Rule{rule}}.YAML()
	if err != nil {
		return nil, err
	}
	parsed, err := policy.Parse("flags", text)
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		return nil, fmt.Errorf("in the identity's flags: %s", problems[0].Cause) // a line number would mean nothing
	}
	return parsed, err
}

// rule returns the rule that gives the pod the flags' identities. fromFile is set if the
// credentials come from a file, and not from the metadata service.
func (f identityFlags) rule(fromFile bool) policy.Rule {
	// The rule's name becomes the AWS session's name, and a pod's host name is the pod's name.
	host, _ := os.Hostname()
	rule := policy.Rule{Name: cmp.Or(host, "sidecar"), Match: policy.Match{CIDRs: []string{daemon.SidecarCaller.Addr.String()}}}
	var awsVia, azureVia providers.Via
	if fromFile {
		awsVia, azureVia = providers.ViaWebIdentity, providers.ViaFederated
	}
	if f.awsRole != "" {
		rule.AWS = &policy.AWS{Role: f.awsRole, Via: awsVia}
	}
	for _, clientID := range f.azureClientIDs {
		rule.Azure = append(rule.Azure, policy.Azure{ClientID: clientID, Resources: f.azureResources, Via: azureVia})
	}
	if f.gcpAccount == string(providers.ViaDirect) {
		rule.GCP = &policy.GCP{Via: providers.ViaDirect}
	} else if f.gcpAccount != "" {
		rule.GCP = &policy.GCP{ServiceAccount: f.gcpAccount}
	}
	return rule
}

// checkPolicy checks that the other flags give all that the pod's identities need. A policy
// with no rule for the pod passes, since a reload may revoke the identity that way.
func (f *sidecarFlags) checkPolicy(rules *policy.Policy) error {
	rule, _ := rules.RuleOf(daemon.SidecarCaller)
	cloud, settings := f.cfg.Cloud.Name, f.cfg.Provider
	if cloud == providers.AWS && settings.Upstream == nil {
		if settings.AWS.Region == "" {
			return errors.New("without a metadata service nothing tells the region; give --aws-region")
		}
		if rule.AWS != nil && rule.AWS.Via == providers.ViaWebIdentity && !policy.IsARN(rule.AWS.Role) && settings.AWS.BaseRoleARN == "" {
			return fmt.Errorf("without a metadata service nothing tells the account of the role %q; give its whole ARN", rule.AWS.Role)
		}
	}
	for _, identity := range rule.Azure {
		if cloud == providers.Azure && identity.Via == providers.ViaFederated && identity.TenantID == "" && settings.Azure.TenantID == "" {
			return fmt.Errorf("the identity %s has no tenant; give --azure-tenant-id", identity.ClientID)
		}
	}
	hasFile := f.cfg.TokenFile != "" || cloud == providers.Azure && f.credentialFiles() > 0
	for _, identity := range rule.Identities(cloud) {
		switch needsFile := policy.ExchangesToken(identity.Via); {
		case needsFile && !hasFile:
			return fmt.Errorf("rule %q: via: %s needs --token-file; on Azure, --azure-client-secret-file or "+
				"--azure-client-certificate-file will do too", rule.Name, identity.Via)
		case !needsFile && settings.Upstream == nil:
			return fmt.Errorf("rule %q: via: %s needs the metadata service; "+
				"give --upstream, which a token, secret or certificate file otherwise turns off", rule.Name, identity.Via)
		}
	}
	return nil
}
