package plan

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const progressEvery = 250

// comparison gathers the changes, one for all of a workload's pods that fare alike.
type comparison struct {
	options       Options
	before, after broker.Decider
	report        *Report
	changes       map[string]*Change
	// workloads says of each whether it changes.
	workloads   map[string]bool
	assumedBase bool
}

func compare(ctx context.Context, cluster *inventory.Cluster, before, after broker.Decider, options Options) (*Report, error) {
	c := &comparison{options: options, before: before, after: after, changes: map[string]*Change{}, workloads: map[string]bool{}, report: &Report{
		Clouds: []providers.CloudName{before.Env.Cloud}, Changes: []*Change{}, Notes: []string{},
	}}
	c.report.Clouds = append(c.report.Clouds, slices.Compact(slices.Sorted(slices.Values(slices.Concat(before.Federated, after.Federated))))...)
	for i, pod := range cluster.Pods {
		if i%progressEvery == 0 {
			if err := context.Cause(ctx); err != nil {
				return nil, err
			}
			options.Progress(fmt.Sprintf("deciding: %d of %d pods", i, len(cluster.Pods)))
		}
		if !pod.Spec.HostNetwork {
			c.add(pod, cluster.Caller(pod))
		}
	}
	c.report.Workloads = len(c.workloads)
	slices.SortStableFunc(c.report.Changes, func(a, b *Change) int {
		return cmp.Or(cmp.Compare(slices.Index(worstFirst, a.Effect), slices.Index(worstFirst, b.Effect)),
			cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Workload, b.Workload))
	})
	if c.assumedBase {
		c.report.Notes = append(c.report.Notes, "ACCOUNT stands for the nodes' AWS account, which the cluster does not record, and matches no real one. For an exact plan, give --aws-base-role-arn.")
	}
	return c.report, nil
}

func (c *comparison) add(pod *inventory.Pod, caller policy.Caller) {
	before, after := c.before.Decide(caller), c.after.Decide(caller)
	changes := []*Change{pathChange(&before[0], &after[0])} // only the home cloud relays paths
	changes = append(changes, nestingChange(c.report.Clouds[0], nestingSide(c.options.Against, caller), nestingSide(c.options.Policy, caller)))
	for _, cloud := range c.report.Clouds {
		had, has := decisionIn(before, cloud), decisionIn(after, cloud)
		changes = append(changes, identityChange(had, has))
		c.assumedBase = c.assumedBase || assumesBase(had) || assumesBase(has)
	}
	changes = slices.DeleteFunc(changes, func(change *Change) bool { return change == nil })

	workload, pods := pod.Namespace()+"/"+pod.Workload, 1
	if pod.StandIn {
		pods = 0
	}
	c.report.Pods += pods
	if len(changes) > 0 && !c.workloads[workload] {
		c.report.Changed++
	}
	c.workloads[workload] = c.workloads[workload] || len(changes) > 0
	for _, change := range changes {
		key := fmt.Sprintf("%s %s %q %q", workload, change.what(), change.Before, change.After)
		if c.changes[key] == nil {
			change.Namespace, change.Workload = pod.Namespace(), pod.Workload
			c.changes[key], c.report.Changes = change, append(c.report.Changes, change)
		}
		c.changes[key].Pods += pods
	}
}

// decisionIn grants nothing in a cloud that is not served.
func decisionIn(decisions []broker.Decision, cloud providers.CloudName) *broker.Decision {
	for _, in := range decisions {
		if in.Cloud == cloud {
			return &in
		}
	}
	return &broker.Decision{Cloud: cloud, Decision: policy.Decision{Source: "a cloud that is not federated"}}
}

func assumesBase(v *broker.Decision) bool {
	texts := v.Identities
	if refusal := v.Access.Grant.NoIdentity; refusal != nil {
		texts = []string{refusal.Message}
	}
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(text, inventory.UnknownBase) })
}
