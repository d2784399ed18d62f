package doctor

import (
	"context"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// callTimeout bounds one call to another service.
	callTimeout = 2 * time.Second
	// runTimeout bounds all of the checks, which run side by side.
	runTimeout = 3500 * time.Millisecond
	// checkTimeout is a little shorter, so that a check has time to report what it waited for.
	checkTimeout = runTimeout - 300*time.Millisecond

	// A legacy iptables table can only be read whole, and these are the most bytes that
	// are read. doctor shares the proxy's memory limit, and the proxy has even less to spare.
	doctorLegacyLimit = 8 << 20
	proxyLegacyLimit  = 1 << 20
)

type check struct {
	name string
	run  func(*node) finding
}

var checks = []check{
	{"upstream", checkUpstream},
	{"hop-limit", checkHopLimit},
	{"rules", checkRules},
	{"uplink-guard", checkUplinkGuard},
	{"proxy", checkProxy},
	{"pod-network", checkPodNetwork},
	{"pod-request", checkPodRequest},
	{"runtime-class", checkRuntimeClass},
	{"policy", checkPolicy},
	{"kube-proxy", checkKubeProxy},
	{"leftover-rules", checkLeftovers},
	{"ebpf", checkEBPF},
	{"cni-cache", checkCNICache},
	{"pod-cidr", checkPodCIDR},
	{"api-server", checkAPIServer},
	{"audience", checkAudience},
	{"issuer", checkIssuer},
	{"cluster-ip", checkClusterIP},
	{"credential-service", checkCredentialService},
	{"clock", checkClock},
	{"host-network", checkHostNetwork},
}

// Run runs every check. It returns within a few seconds, whatever is broken.
func Run(ctx context.Context, cfg Config) []report.Finding {
	return run(ctx, cfg, doctorLegacyLimit, checks)
}

// Interception runs the checks whose failure means that pods may reach the real metadata
// service. They send no packet, and are cheap enough to repeat every few minutes.
// They need only cfg.Intercept and cfg.Proxy.Intercept.
func Interception(ctx context.Context, cfg Config) []report.Finding {
	return run(ctx, cfg, proxyLegacyLimit, []check{{"rules", checkRules}, {"uplink-guard", checkUplinkGuard}, {"ebpf", checkEBPF}})
}

func run(ctx context.Context, cfg Config, legacyLimit uint32, list []check) []report.Finding {
	ctx, cancel := context.WithTimeout(ctx, runTimeout)
	defer cancel()
	checkCtx, cancelChecks := context.WithTimeout(ctx, checkTimeout)
	defer cancelChecks()

	n := newNode(checkCtx, cfg, legacyLimit)
	answers := make([]chan finding, len(list))
	for i, c := range list {
		answers[i] = make(chan finding, 1)
		go func() { answers[i] <- c.runSafely(n) }()
	}
	findings := make([]report.Finding, len(list))
	for i, c := range list {
		f := notChecked("it did not finish in %s", runTimeout)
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
		findings[i] = f
	}
	return findings
}

// runSafely recovers from a panic, so that a check that trips over a strange node
// ends neither the other checks nor the serving proxy that repeats it.
func (c check) runSafely(n *node) (f finding) {
	defer func() {
		if cause := recover(); cause != nil {
			f = notChecked("the check broke, which is a bug in imds-proxy: %v", cause)
		}
	}()
	return c.run(n)
}
