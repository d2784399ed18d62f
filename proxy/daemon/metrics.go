package daemon

import (
	"runtime"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func (d *Daemon) registerMetrics() {
	d.registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		gauges{d},
		prometheus.NewCounterFunc(prometheus.CounterOpts{
			Name: "imds_proxy_log_lines_lost_total",
			Help: "Lines of the log, the audit log's included, that its reader did not take in time.",
		}, func() float64 {
			if d.cfg.LostLogLines == nil {
				return 0
			}
			return float64(d.cfg.LostLogLines())
		}),
	)
}

var guardVerdicts = prometheus.NewDesc("imds_proxy_uplink_guard_verdicts_total",
	"The node's own connections that the uplink guard let through, and the packets of others that it dropped.", []string{"verdict"}, nil)

// gauges are read at each scrape, so that an idle node polls nothing. No label
// names a pod or an identity: pods may be able to read the metrics.
type gauges struct{ *Daemon }

// Describe names nothing, since collecting to find the names would read the CNI
// cache before the rules are in.
func (gauges) Describe(chan<- *prometheus.Desc) {}

func (d gauges) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, value float64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("imds_proxy_"+name, help, nil, labels), prometheus.GaugeValue, value)
	}
	gauge("build_info", "The running release.", 1, prometheus.Labels{"version": d.cfg.Version, "goversion": runtime.Version()})
	gauge("ready", "Whether the proxy is ready to answer pods.", oneIf(d.Readiness().Ready), nil)

	policy := d.policies.status()
	gauge("policy_last_reload_successful", "Whether the newest version of the policy is the one in force.",
		oneIf(policy.Hash != "" && policy.Rejected == ""), nil)
	gauge("policy_info", "The hash of the policy in force, which is empty while there is none.", 1, prometheus.Labels{"hash": policy.Hash})
	gauge("policy_includes_broken", "Whether a fault in an included file makes the policy refuse some pods.", oneIf(policy.Broken != ""), nil)
	gauge("policy_rules", "Rules in the policy in force.", float64(policy.Rules), nil)
	gauge("policy_loaded_timestamp_seconds", "When the policy in force was loaded.", float64(max(policy.Loaded.Unix(), 0)), nil)

	if d.fence != nil {
		rules := d.fenceStatus()
		gauge("intercept_intact", "Whether the node's fence is in place.", oneIf(rules.Intact), nil)
		missing := map[string]bool{}
		for _, guard := range rules.MissingParts {
			missing[guard.Name] = true
		}
		for _, guard := range fence.PartNames() {
			gauge("intercept_guard_missing", "Whether the node lacks a guard.", oneIf(missing[guard]), prometheus.Labels{"guard": guard})
		}
		if d.cfg.UplinkGuard {
			var counted report.UplinkCounters
			if rules.Uplink != nil && rules.Uplink.Counters != nil {
				counted = *rules.Uplink.Counters
			}
			out <- prometheus.MustNewConstMetric(guardVerdicts, prometheus.CounterValue, float64(counted.Node), "node")
			out <- prometheus.MustNewConstMetric(guardVerdicts, prometheus.CounterValue, float64(counted.Dropped), "dropped")
		}
	}
	if d.network != nil {
		network := d.network.status()
		gauge("namespaces_entered", "Network namespaces in which the proxy listens.", float64(network.Entered), nil)
		gauge("pods_unserved", "Running pods whose requests cannot reach the proxy.", float64(len(network.Unserved)), nil)
	}
	for _, finding := range d.checks.latest() {
		gauge("intercept_check_failed", "Whether one of doctor's checks of the interception fails.",
			oneIf(finding.Result == report.Failure), prometheus.Labels{"check": finding.Check})
	}
	if d.pods != nil {
		gauge("kubernetes_watch_healthy", "Whether the API server is being watched.",
			oneIf(d.pods.store.Tried.Reached() && d.callersStatus().Fault == ""), nil)
		gauge("startup_taint_pending", "Whether the start-up taint is yet to be lifted.", oneIf(d.pods.taintPending.Load()), nil)
	}

	withIdentity, states := 0, map[string]int{stateFresh: 0, stateStale: 0, stateMissing: 0}
	statuses := d.podStatuses()
	counted := map[providers.CredentialStatus]bool{}
	for _, status := range statuses {
		if len(status.Identities()) > 0 {
			withIdentity++
		}
		for _, credential := range status.Credentials {
			state := stateOf(credential)
			credential.Failure = nil // made anew for each caller that shares the credential
			if state != "" && !counted[credential] {
				counted[credential] = true
				states[state]++
			}
		}
	}
	for identity, count := range map[string]int{"granted": withIdentity, "none": len(statuses) - withIdentity} {
		gauge("callers", "Pods on the node, or static callers, by whether they have an identity.",
			float64(count), prometheus.Labels{"identity": identity})
	}
	for state, count := range states {
		gauge("credentials", "Credentials that callers need, by state.", float64(count), prometheus.Labels{"state": state})
	}
}

// The states of a credential, as the state label spells them.
const (
	stateFresh = "fresh"
	// stateStale is still served, but its renewal is failing.
	stateStale   = "stale"
	stateMissing = "missing"
)

// stateOf is empty for a credential that has not been tried yet.
func stateOf(credential providers.CredentialStatus) string {
	switch {
	case credential.Cached && credential.Failure == nil:
		return stateFresh
	case credential.Cached:
		return stateStale
	case credential.Failure != nil:
		return stateMissing
	}
	return ""
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
