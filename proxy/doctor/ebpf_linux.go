package doctor

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/internal/ruleset"
)

// checkEBPF asks whether pods' packets can skip netfilter, and so the fence's table,
// with no uplink guard to stop them. Pods are served either way.
func checkEBPF(n *node) finding {
	plane, err := n.dataPlane()
	if err != nil {
		return found(NotChecked, "%v", err)
	}
	ours, err := n.fence()
	if err != nil {
		return found(NotChecked, "%v", err)
	}
	guarded := len(guardFaults(ours)) == 0
	switch {
	case plane.name == "" && plane.unread != nil && !guarded:
		return found(NotChecked, "%v", plane.unread)
	case plane.name == "":
		return found(OK, "no sign of an eBPF data plane")
	case guarded:
		return found(OK, "%s runs eBPF, and the uplink guard drops what skips netfilter", plane.name)
	case !n.Intercept:
		return found(NotChecked, "%s runs eBPF, and with --intercept none there is no fence", plane.name)
	case !plane.canRoute || n.ciliumMasqueradesInNetfilter():
		return found(OK, "%s runs eBPF, but does not route past netfilter", plane.name).because(plane.evidence)
	}
	result := Failure
	// A packet that the table dropped shows that some pod passes through netfilter.
	dropped := func(r fence.Rule) bool { return r.Packets > 0 && strings.HasPrefix(r.Meaning, "drop") }
	if !ours.Installed && n.Proxy == nil || slices.ContainsFunc(ours.Rules, dropped) {
		result = Warning
	}
	return found(result, "%s can use eBPF host routing, which skips the fence: a pod that is not entered, or has a packet socket, may reach the real service", plane.name).
		because(plane.evidence).because(n.whyUnguarded(ours)...).fix(
		"# Run the uplink guard, which needs Linux 6.6:", helmSet("uplinkGuard=true"),
		"# Or set Cilium's bpf.hostLegacyRouting=true. That closes the hole, but doctor sees it only with bpf.masquerade=false.")
}

// ciliumMasqueradesInNetfilter rules out eBPF host routing, which Cilium uses only
// when it masquerades in eBPF too.
func (n *node) ciliumMasqueradesInNetfilter() bool {
	fw, _ := n.firewall() // rules that cannot be read are no evidence
	return len(fw.hasRule("nat", "CILIUM_POST_nat", func(r ruleset.Rule) bool { return r.Mentions("cilium masquerade non-cluster") })) > 0
}
