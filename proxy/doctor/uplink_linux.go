package doctor

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/fence"
)

// guardFaults says why the uplink guard cannot be relied on. It is empty if it can.
func guardFaults(ours *fence.Report) []string {
	switch {
	case ours.Uplink == nil:
		return []string{"no uplink guard is installed"}
	case len(ours.Uplink.Uplinks) == 0:
		return []string{"the uplink guard has found no uplink"}
	}
	return ours.Uplink.Faults
}

// whyUnguarded adds what the proxy says to guardFaults.
func (n *node) whyUnguarded(ours *fence.Report) []string {
	return slices.Concat(guardFaults(ours), n.whyMissing(fence.PartGuard))
}

// whyMissing is empty unless the proxy wants that guard, and cannot have it.
func (n *node) whyMissing(guard string) []string {
	if n.Proxy != nil {
		for _, missing := range n.Proxy.Intercept.MissingParts {
			if missing.Name == guard {
				return []string{"the proxy says: " + missing.Reason}
			}
		}
	}
	return nil
}

func checkUplinkGuard(n *node) finding {
	ours, err := n.fence()
	switch {
	case err != nil:
		return found(NotChecked, "%v", err)
	case ours.Uplink == nil: // the ebpf check says whether that matters here
		return found(NotChecked, "%s", strings.Join(n.whyUnguarded(ours), "; "))
	case len(guardFaults(ours)) > 0:
		return found(Failure, "it is not first on every uplink, or was changed: pods may get past it").because(n.whyUnguarded(ours)...).
			fix("# A running proxy puts it back. Without one:", "imds-proxy intercept install", "# To see whose program is ahead of it:", "bpftool net show")
	case n.whyMissing(fence.PartGuard) != nil:
		return found(Failure, "it is in place, but the proxy cannot repair it or put it on a new uplink").because(n.whyMissing(fence.PartGuard)...).
			fix("# Put that right and restart the proxy. If pods do not skip netfilter, the guard can go instead:", helmSet("uplinkGuard=false"))
	case n.Proxy != nil && n.Proxy.Intercept.Uplink != nil: // only the proxy can read the counters
		return found(OK, "%s", n.Proxy.Intercept.Uplink)
	}
	return found(OK, "%s", ours.Uplink)
}
