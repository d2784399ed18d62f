package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// planWithoutTool starts from the policy and the settings of the imds-proxy that is
// installed, or else from the defaults.
func (c *cluster) planWithoutTool(ctx context.Context, r *inventory.Reader, options Options) (*Report, error) {
	report := &Report{Tool: None, Components: []Component{}, Annotations: []Annotation{}, Differences: []Difference{}, Notes: []string{}}
	settings, base, err := c.readInstallation(ctx, r, options, report)
	if err != nil {
		return nil, err
	}
	env := policy.Env{BaseRoleARN: cmp.Or(options.BaseRoleARN, withSlash(settings.BaseRoleARN), inventory.UnknownBase)}
	if env.Sources, err = policy.ParseSources(settings.Annotations); err != nil {
		return nil, fmt.Errorf("the installed proxy's --annotations: %w", err)
	}
	c.ReadServiceAccounts(ctx, r)
	if env.Sources.Has(policy.AADPodIdentity) {
		c.ReadBindings(ctx, r)
	}
	if classes := readSecretProviderClasses(ctx, r); len(classes) > 0 {
		report.SecretProviderClasses = classes
	}
	if c.unread = r.Unread; r.Err != nil {
		return nil, r.Err
	}
	report.Values = Values{Provider: providers.CloudName(settings.Provider), Annotations: append([]string{}, env.Sources.Names()...), TokenlessCredentials: settings.Tokenless}

	identities := func(p *pod) []string { return identitiesOf(base, c.Caller(p), env) }
	for _, p := range c.Pods {
		if p.Spec.HostNetwork {
			continue
		}
		report.Pods++
		if by := blocker(c.named, p); by != nil && len(identities(p)) > 0 {
			report.Differences = append(report.Differences, denied(p, strings.Join(identities(p), ", "), by))
		}
	}
	return report, c.finish(report, base, func(p *pod) bool { return len(identities(p)) > 0 })
}

func (c *cluster) readInstallation(ctx context.Context, r *inventory.Reader, options Options, report *Report) (inventory.Settings, *policy.Policy, error) {
	all, err := inventory.FindInstallations(ctx, r.Client, options.ProxyNamespace)
	if errors.Is(err, inventory.ErrNotInstalled) && options.ProxyNamespace == "" && options.DaemonSet == "" {
		c.note("No kube2iam, kiam, aad-pod-identity or imds-proxy was found. If an old tool runs under another name, give --from.")
		c.note("These values give no pod the node's identity. If pods use it today, see docs/migrate-node-identity.md, and keep the deny rules first.")
		return inventory.DefaultSettings(), policy.Empty(), nil
	} else if err != nil {
		return inventory.Settings{}, nil, err
	}
	installation, err := inventory.Choose(all, options.DaemonSet)
	if err != nil {
		return inventory.Settings{}, nil, err
	}
	installed, err := installation.Policy(ctx, r.Client)
	if err != nil {
		return inventory.Settings{}, nil, err
	}
	report.Components = append(report.Components, Component{
		Name: inventory.ProxyContainer, Place: installation.Namespace + "/daemonset/" + installation.Name, Image: installation.Template.Proxy().Image, Flags: []Flag{},
	})
	c.note("The policy is that of the ConfigMap %s, with rules added. Give helm these values after your own, or copy the new rules to where you keep your policy.", installation.Settings.PolicyConfigMap)
	for _, fault := range installed.Broken() {
		c.note("An included file has a fault, so the pods that it touches were taken to have no identity: %s", fault)
	}
	return installation.Settings, installed, nil
}

// identitiesOf names what a pod gets in any cloud, since nodes discover their own.
func identitiesOf(rules *policy.Policy, caller policy.Caller, env policy.Env) (names []string) {
	for _, env.Cloud = range []providers.CloudName{providers.AWS, providers.Azure, providers.GCP} {
		d := rules.Decide(caller, env)
		names = append(names, d.Identities...)
		// Without the nodes' account, a consent, a mayClaim or a template may fail here, and not on the nodes.
		if d.Named && len(d.Identities) == 0 && env.Cloud == providers.AWS && env.BaseRoleARN == inventory.UnknownBase {
			names = append(names, "perhaps the role of "+d.Source)
		}
	}
	return slices.Compact(names)
}
