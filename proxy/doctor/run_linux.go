package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// patience is how long one peer may stay silent.
	patience = 2 * time.Second
	// budget ends all checks, which run side by side.
	budget = 3500 * time.Millisecond

	// The largest legacy iptables table that is read. doctor shares the proxy's
	// memory limit, and the proxy has less still to spare.
	doctorLegacyLimit = 8 << 20
	proxyLegacyLimit  = 1 << 20
)

type check struct {
	name string
	run  func(*node) finding
	// interception marks a check that only reads the kernel, and whose failure
	// means that pods may reach the real metadata service.
	interception bool
}

func checks() []check {
	return []check{
		{"upstream", checkUpstream, false},
		{"hop-limit", checkHopLimit, false},
		{"rules", checkRules, true},
		{"uplink-guard", checkUplinkGuard, true},
		{"proxy", checkProxy, false},
		{"pod-network", checkPodNetwork, false},
		{"pod-request", checkPodRequest, false},
		{"runtime-class", checkRuntimeClass, false},
		{"policy", checkPolicy, false},
		{"kube-proxy", checkKubeProxy, false},
		{"leftover-rules", checkLeftovers, false},
		{"ebpf", checkEBPF, true},
		{"cni-cache", checkCNICache, false},
		{"pod-cidr", checkPodCIDR, false},
		{"api-server", checkAPIServer, false},
		{"audience", checkAudience, false},
		{"issuer", checkIssuer, false},
		{"cluster-ip", checkClusterIP, false},
		{"credential-service", checkCredentialService, false},
		{"clock", checkClock, false},
		{"host-network", checkHostNetwork, false},
	}
}

// Run makes every check, within a few seconds whatever is broken.
func Run(ctx context.Context, cfg Config) []Finding {
	return run(ctx, cfg, doctorLegacyLimit, checks())
}

// Interception makes the checks of the fence: rules, uplink-guard and ebpf. They send
// no packet, and are cheap enough to repeat every few minutes. Of cfg they need only
// Intercept and Proxy.Intercept.
func Interception(ctx context.Context, cfg Config) []Finding {
	return run(ctx, cfg, proxyLegacyLimit, slices.DeleteFunc(checks(), func(c check) bool { return !c.interception }))
}

// contained keeps a check that trips over a strange node from ending the others,
// or the serving proxy that repeats it.
func (c check) contained(n *node) (f finding) {
	defer func() {
		if cause := recover(); cause != nil {
			f = found(NotChecked, "the check broke, which is a fault in imds-proxy: %v", cause)
		}
	}()
	return c.run(n)
}

func run(ctx context.Context, cfg Config, legacyLimit uint32, list []check) []Finding {
	// Checks give up a moment before the budget, to report what they waited for.
	const grace = 300 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, budget)
	defer cancel()
	checkCtx, cancelChecks := context.WithTimeout(ctx, budget-grace)
	defer cancelChecks()

	n := newNode(checkCtx, cfg, legacyLimit)
	answers := make([]chan finding, len(list))
	for i, c := range list {
		answers[i] = make(chan finding, 1)
		go func() { answers[i] <- c.contained(n) }()
	}
	findings := make([]Finding, len(list))
	for i, c := range list {
		f := found(NotChecked, "it did not finish in %s", budget)
		select {
		case f = <-answers[i]:
		case <-ctx.Done():
			if len(answers[i]) > 0 {
				f = <-answers[i]
			}
		}
		f.Check, f.Summary = c.name, report.EscapeLine(f.Summary)
		for _, lines := range [][]string{f.Evidence, f.Fix} {
			for j, line := range lines {
				lines[j] = report.EscapeLine(line)
			}
		}
		findings[i] = Finding(f)
	}
	return findings
}
