package doctor

import "github.com/imds-proxy/imds-proxy/proxy/fence"

// checkRules looks at the fence's table, which keeps from the real service whatever
// the listeners in pods do not catch.
func checkRules(n *node) finding {
	ours, err := n.fence()
	switch {
	case err != nil:
		return found(NotChecked, "%v", err)
	case !n.Intercept && ours.Installed:
		return found(Warning, "the proxy runs with --intercept none, but the fence is installed, and nothing repairs it").
			fix("imds-proxy intercept remove")
	case !n.Intercept:
		return found(NotChecked, "with --intercept none, something else must send callers to the proxy")
	case len(guardFaults(ours)) == 0 && (!ours.Installed || n.whyMissing(fence.PartTable) != nil && len(ours.Faults) > 0):
		return found(Warning, "the fence has no rules in place: the uplink guard alone keeps pods from the real service").because(n.whyMissing(fence.PartTable)...)
	case !ours.Installed && n.Proxy == nil:
		return found(Warning, "no rules are installed: pods reach the real metadata service").
			fix("# Install imds-proxy. To keep pods from that service until then:", "imds-proxy intercept install")
	case !ours.Installed:
		f := found(Failure, "the proxy runs, but its rules are gone: pods can reach the real metadata service")
		if fault := n.Proxy.Intercept.Fault; fault != "" {
			f = f.because("the proxy says: " + fault)
		}
		return f.fix("# Restart the proxy, which installs them.")
	case len(ours.Faults) > 0:
		return found(Failure, "the fence's rules were changed").because(ours.Faults...).
			fix("# A running proxy repairs them at once. Without one:", "imds-proxy intercept install")
	}
	return found(OK, "the fence's rules are intact")
}
