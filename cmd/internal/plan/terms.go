package plan

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// bothTerms is what serve decides by today and would afterwards, apart from the policies.
func bothTerms(ctx context.Context, r *inventory.Reader, installation *inventory.Installation, options Options) (before, after broker.Decider, err error) {
	installed, discovered := installation.Settings, discoverBase(ctx, installation, options)
	installed.BaseRoleARN = cmp.Or(installed.BaseRoleARN, discovered)
	if before, err = termsOf(ctx, r, installed, options.Settings); err != nil || options.Values == nil {
		return before, before, err
	}
	values := options.Values
	after, err = termsOf(ctx, r, inventory.Settings{
		Provider: string(before.Env.Cloud), Federate: values.Federate, Annotations: values.Sources.Names(),
		BaseRoleARN: cmp.Or(values.BaseRoleARN, discovered), Tokenless: values.Tokenless,
	}, options.Settings)
	return before, after, err
}

// discoverBase asks a node for a base ARN that no flag gives. It is empty if that
// fails, as for a user who may only list: the report then says what it assumed.
func discoverBase(ctx context.Context, installation *inventory.Installation, options Options) string {
	ready := slices.IndexFunc(installation.Pods, func(p *inventory.Pod) bool { return p.Status.Conditions.Has("Ready") })
	if options.ProxyStatus == nil || ready < 0 || cmp.Or(options.Settings.BaseRoleARN, installation.Settings.BaseRoleARN) != "" {
		return ""
	}
	options.Progress("asking a node for its account")
	status, err := options.ProxyStatus(ctx, installation.Pods[ready])
	if err != nil || status.Node == nil {
		return ""
	}
	return status.Node.BaseRoleARN
}

// termsOf lets the settings that were given replace the installed ones.
func termsOf(ctx context.Context, r *inventory.Reader, installed, given inventory.Settings) (terms broker.Decider, err error) {
	if given.Federate != nil {
		installed.Federate = given.Federate
	}
	if given.Annotations != nil {
		installed.Annotations = given.Annotations
	}
	terms.Env.Tokenless = installed.Tokenless
	if terms.Env.Sources, err = policy.ParseSources(installed.Annotations); err != nil {
		return terms, fmt.Errorf("--annotations: %w", err)
	}
	base, err := inventory.BaseARN(cmp.Or(given.BaseRoleARN, installed.BaseRoleARN))
	if err != nil {
		return terms, fmt.Errorf("--aws-base-role-arn: %w", err)
	}
	terms.Env.BaseRoleARN = cmp.Or(base, inventory.UnknownBase)

	// In a cloud that the policy does not know, nothing would ever seem to change.
	terms.Env.Cloud = cloudName(cmp.Or(given.Provider, installed.Provider))
	if terms.Env.Cloud == "auto" {
		if terms.Env.Cloud, err = nodesCloud(ctx, r); err != nil {
			return terms, err
		}
	} else if terms.Env.Cloud != providers.None && !policy.Knows(terms.Env.Cloud) {
		return terms, fmt.Errorf("--provider: %q is not a cloud that imds-proxy serves", terms.Env.Cloud)
	}
	for _, name := range installed.Federate {
		switch cloud := cloudName(name); {
		case !policy.Knows(cloud):
			return terms, fmt.Errorf("--federate: %q is not a cloud that imds-proxy serves", name)
		case cloud != terms.Env.Cloud && !slices.Contains(terms.Federated, cloud):
			terms.Federated = append(terms.Federated, cloud)
		}
	}
	return terms, nil
}

func cloudName(typed string) providers.CloudName {
	return providers.CloudName(strings.ToLower(strings.TrimSpace(typed)))
}

// nodesCloud reads the scheme of the nodes' provider ids, such as aws:///ZONE/INSTANCE.
func nodesCloud(ctx context.Context, r *inventory.Reader) (providers.CloudName, error) {
	found := map[providers.CloudName]bool{}
	for _, node := range inventory.List[inventory.Node](ctx, r, inventory.NodesPath, inventory.Required) {
		if scheme, _, _ := strings.Cut(node.Spec.ProviderID, ":"); policy.Knows(cloudName(scheme)) {
			found[cloudName(scheme)] = true
		}
	}
	if r.Err != nil {
		return "", fmt.Errorf("%w, or give --provider", r.Err)
	}
	clouds := slices.Sorted(maps.Keys(found))
	if len(clouds) != 1 {
		return "", fmt.Errorf("the nodes' provider ids name %s, and not one; give --provider", report.Count(len(clouds), "cloud"))
	}
	return clouds[0], nil
}
