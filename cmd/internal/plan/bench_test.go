package plan

import (
	"fmt"
	"io"
	"runtime"
	"testing"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// BenchmarkTenThousandPods is all that follows the listing, with 1,000 rules in
// two clouds. Each pod is its own workload, half have no rule, and the rest change.
func BenchmarkTenThousandPods(b *testing.B) {
	cluster := &inventory.Cluster{Progress: func(string) {}}
	for i := range 10_000 {
		pod := &inventory.Pod{Workload: fmt.Sprint("deployment/app-", i)}
		pod.Metadata.Namespace, pod.Spec.ServiceAccountName = fmt.Sprint("team-", i%80), fmt.Sprint("app-", i%2000)
		cluster.Pods = append(cluster.Pods, pod)
	}
	rules := func(role string) (rules []string) {
		for i := range 1000 {
			rules = append(rules, fmt.Sprintf("name: r%d, match: {namespaces: [team-%d], serviceAccounts: [app-%[1]d]}, aws: {role: %[3]s-%[1]d}, "+
				"azure: [{via: federated, clientId: %08[1]d-2222-3333-4444-555555555555}]", i, i%80, role))
		}
		return rules
	}
	decider := broker.Decider{Env: policy.Env{Cloud: providers.AWS, BaseRoleARN: base, Sources: policy.DefaultSources}, Federated: []providers.CloudName{providers.Azure}}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for b.Loop() {
		old, proposed := decider, decider
		old.Policy, proposed.Policy = parse(b, rules("old")...), parse(b, rules("new")...)
		report, err := compare(b.Context(), cluster, old, proposed)
		if err != nil || report.Changed != 5000 {
			b.Fatal(report.Changed, err)
		}
		report.Print(io.Discard)
	}
	// What the runtime has taken from the system never shrinks, so this bounds the peak.
	runtime.ReadMemStats(&after)
	b.ReportMetric(float64(after.Sys-before.Sys)/(1<<20), "peak-MiB")
}
