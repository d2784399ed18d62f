// Package plan says which workloads would gain, lose or change an identity or a
// path under a new policy. It asks the code that serves requests.
package plan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Options say what to compare.
type Options struct {
	Policy *policy.Policy
	// Values are the settings that come with Policy, if it is from the chart's values.
	Values *policy.Settings
	// Against is nil for the policy that the cluster has.
	Against *policy.Policy
	// Settings replace the installed proxy's, where they are set.
	Settings inventory.Settings
	// ProxyNamespace and DaemonSet choose among several installations.
	ProxyNamespace, DaemonSet string
	Progress                  func(text string)
	// ProxyStatus, if set, asks the proxy in a pod for its status.
	ProxyStatus func(ctx context.Context, proxy *inventory.Pod) (*report.Status, error)
}

// Make reads the cluster, and changes nothing.
func Make(ctx context.Context, client *kube.Client, options Options) (*Report, error) {
	options.Progress("finding the proxy")
	all, err := inventory.FindInstallations(ctx, client, options.ProxyNamespace)
	switch {
	case errors.Is(err, inventory.ErrNotInstalled) && options.Against == nil:
		return nil, fmt.Errorf("%w; name the policy to compare with in --against", err)
	case errors.Is(err, inventory.ErrNotInstalled) && options.ProxyNamespace == "" && options.DaemonSet == "":
		all = []*inventory.Installation{{Settings: inventory.DefaultSettings()}}
	case err != nil:
		return nil, err
	}
	installation, err := inventory.Choose(all, options.DaemonSet)
	if err != nil {
		return nil, err
	}
	r := &inventory.Reader{Client: client, Progress: options.Progress}
	before, after, err := bothTerms(ctx, r, installation, options)
	if err != nil {
		return nil, err
	}
	if options.Against == nil {
		if options.Against, err = installation.Policy(ctx, client); err != nil {
			return nil, fmt.Errorf("%w\nto compare with a file in its place, give --against", err)
		}
	}
	before.Policy, after.Policy = options.Against, options.Policy
	cluster, err := read(ctx, r, before.Env.Sources|after.Env.Sources)
	if err != nil {
		return nil, err
	}
	leaveOutOthers(cluster, all, installation)
	report, err := compare(ctx, cluster, before, after, options)
	if err != nil {
		return nil, err
	}
	report.Before, report.After = options.Against.Hash(), options.Policy.Hash()
	if installation.Name == "" {
		report.Notes = append(report.Notes, "imds-proxy is not installed, so its default settings were assumed where no flag gave one.")
	}
	return report, nil
}

// read fails if any kind is missing, since "no change" must be true of them all.
func read(ctx context.Context, r *inventory.Reader, sources policy.Sources) (*inventory.Cluster, error) {
	cluster := inventory.Read(ctx, r)
	cluster.ReadServiceAccounts(ctx, r)
	if sources.Has(policy.AADPodIdentity) {
		cluster.ReadBindings(ctx, r)
	}
	if r.Err == nil && len(r.Unread) > 0 {
		return nil, fmt.Errorf("this user may not list %s, so workloads would be missed; use a context that may", strings.Join(r.Unread, ", "))
	}
	return cluster, r.Err
}

// leaveOutOthers drops the pods on nodes that have another installation's policy.
func leaveOutOthers(cluster *inventory.Cluster, all []*inventory.Installation, own *inventory.Installation) {
	others := map[string]bool{}
	for _, installation := range all {
		for _, pod := range installation.Pods {
			others[pod.Spec.NodeName] = true
		}
	}
	for _, pod := range own.Pods {
		delete(others, pod.Spec.NodeName)
	}
	cluster.Pods = slices.DeleteFunc(cluster.Pods, func(p *inventory.Pod) bool { return p.Spec.NodeName != "" && others[p.Spec.NodeName] })
}
