package doctor

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// checkRules checks the fence's tables, which drop the requests that the listeners in pods do not catch.
func checkRules(n *node) finding {
	state, err := n.fence()
	switch {
	case err != nil:
		return notChecked("%v", err)
	case !n.Intercept && state.Installed:
		return warning("the proxy runs with --intercept none, but the fence is installed, and nothing repairs it").
			WithFix("imds-proxy intercept remove")
	case !n.Intercept:
		return notChecked("with --intercept none, something else must send callers to the proxy")
	case len(guardProblems(state)) == 0 && (!state.Installed || n.whyMissing(fence.PartTable) != nil && len(state.Faults) > 0):
		// The tables are absent, or another program owns their name, so that the proxy cannot write them.
		return warning("the fence has no rules in place: the uplink guard alone keeps pods from the real service").WithEvidence(n.whyMissing(fence.PartTable)...)
	case !state.Installed && n.Proxy == nil:
		return warning("no rules are installed: pods reach the real metadata service").
			WithFix("# Install imds-proxy. To keep pods from that service until then:", "imds-proxy intercept install")
	case !state.Installed:
		f := failure("the proxy runs, but its rules are gone: pods can reach the real metadata service")
		if problem := n.Proxy.Intercept.Fault; problem != "" {
			f = f.WithEvidence("the proxy says: " + problem)
		}
		return f.WithFix("# Restart the proxy, which installs them.")
	case len(state.Faults) > 0:
		return failure("the fence's rules were changed").WithEvidence(state.Faults...).
			WithFix("# A running proxy repairs them at once. Without one:", "imds-proxy intercept install")
	}
	return passed("the fence's rules are intact")
}

func checkUplinkGuard(n *node) finding {
	state, err := n.fence()
	switch {
	case err != nil:
		return notChecked("%v", err)
	case state.Uplink == nil: // the ebpf check says whether that matters here
		return notChecked("%s", strings.Join(n.whyUnguarded(state), "; "))
	case len(guardProblems(state)) > 0:
		return failure("it is not first on every uplink, or was changed: pods may get past it").WithEvidence(n.whyUnguarded(state)...).
			WithFix("# A running proxy puts it back. Without one:", "imds-proxy intercept install", "# To see whose program is ahead of it:", "bpftool net show")
	case n.whyMissing(fence.PartGuard) != nil:
		return failure("it is in place, but the proxy cannot repair it or put it on a new uplink").WithEvidence(n.whyMissing(fence.PartGuard)...).
			WithFix("# Correct the cause and restart the proxy. If pods do not skip netfilter, the guard can go instead:", helmSet("uplinkGuard=false"))
	case n.Proxy != nil && n.Proxy.Intercept.Uplink != nil: // only the proxy can read the counters
		return passed("%s", n.Proxy.Intercept.Uplink)
	}
	return passed("%s", state.Uplink)
}

// guardProblems says why the uplink guard cannot be relied on. It is empty if the guard works.
func guardProblems(state *fence.Report) []string {
	switch {
	case state.Uplink == nil:
		return []string{"no uplink guard is installed"}
	case len(state.Uplink.Uplinks) == 0:
		return []string{"the uplink guard has found no uplink"}
	}
	return state.Uplink.Faults
}

// whyUnguarded lists the guard's problems, and the proxy's own reason if it cannot install the guard.
func (n *node) whyUnguarded(state *fence.Report) []string {
	return slices.Concat(guardProblems(state), n.whyMissing(fence.PartGuard))
}

// whyMissing returns the proxy's reason for a part of the fence that it wants and cannot install.
// Otherwise it is empty.
func (n *node) whyMissing(part string) []string {
	if n.Proxy != nil {
		for _, missing := range n.Proxy.Intercept.MissingParts {
			if missing.Name == part {
				return []string{"the proxy says: " + missing.Reason}
			}
		}
	}
	return nil
}

// isFenced reports whether pods are kept from the real metadata service.
func (n *node) isFenced() bool {
	state, err := n.fence()
	return err == nil && (state.Installed || len(guardProblems(state)) == 0) || !n.Intercept && n.Proxy != nil
}

// checkEBPF asks whether pods' packets can skip netfilter, and with it the fence's tables,
// on a node that has no uplink guard to stop them. Pods are served either way.
func checkEBPF(n *node) finding {
	state, err := n.fence()
	if err != nil {
		return notChecked("%v", err)
	}
	plane, err := findDataPlane()
	switch guarded := len(guardProblems(state)) == 0; {
	case err != nil && !guarded:
		return notChecked("%v", err)
	case plane.name == "":
		return passed("no sign of an eBPF data plane")
	case guarded:
		return passed("%s runs eBPF, and the uplink guard drops what skips netfilter", plane.name)
	case !n.Intercept:
		return notChecked("%s runs eBPF, and with --intercept none there is no fence", plane.name)
	case !plane.canRoute || n.ciliumMasqueradesInNetfilter():
		return passed("%s runs eBPF, but does not route past netfilter", plane.name).WithEvidence(plane.evidence)
	}
	result := report.Failure
	// A packet that the table dropped shows that some pod passes through netfilter.
	dropped := func(r fence.Rule) bool { return r.Packets > 0 && strings.HasPrefix(r.Meaning, "drop") }
	if !state.Installed && n.Proxy == nil || slices.ContainsFunc(state.Rules, dropped) {
		result = report.Warning
	}
	return found(result, "%s can use eBPF host routing, which skips the fence: a pod that is not entered, or has a packet socket, may reach the real service", plane.name).
		WithEvidence(plane.evidence).WithEvidence(n.whyUnguarded(state)...).WithFix(
		"# Run the uplink guard, which needs Linux 6.6:", helmSet("uplinkGuard=true"),
		"# Or set Cilium's bpf.hostLegacyRouting=true. That closes the hole, but doctor sees it only with bpf.masquerade=false.")
}

// ciliumMasqueradesInNetfilter reports whether Cilium masquerades with iptables. That rules out
// eBPF host routing, which Cilium uses only when it masquerades in eBPF too.
func (n *node) ciliumMasqueradesInNetfilter() bool {
	fw, _ := n.firewall() // rules that cannot be read are no evidence
	masquerades := func(r rule) bool { return bytes.Contains(r.comment, []byte("cilium masquerade non-cluster")) }
	return slices.ContainsFunc(fw.chains, func(c chain) bool { return c.name == ciliumChain && slices.ContainsFunc(c.rules, masquerades) })
}

// dataPlane describes a network plugin that runs eBPF, as far as the kernel shows it. The plugin's
// settings, which decide whether it skips netfilter, cannot be read from here.
type dataPlane struct {
	// name is empty if there is no sign of such a plugin.
	name     string
	evidence string
	// canRoute is false if only pods' links have programs, as with a network policy engine.
	canRoute bool
}

func findDataPlane() (dataPlane, error) {
	switch {
	case linkNamed("cilium_host") != nil:
		return dataPlane{name: "Cilium", evidence: "the link cilium_host exists", canRoute: true}, nil
	case linkNamed("bpfin.cali") != nil:
		return dataPlane{name: "Calico's eBPF data plane", evidence: "the link bpfin.cali exists", canRoute: true}, nil
	}
	// A dump is interrupted when a pod comes or goes. Its result is good enough all the same.
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return dataPlane{}, fmt.Errorf("list the node's links: %w", err)
	}
	routes, _ := netlink.RouteGet(providers.MetadataAddrs()[0].AsSlice()) // a node may have no such route
	var podLink, uplink string
	for _, l := range links {
		isUplink := len(routes) > 0 && routes[0].LinkIndex == l.Attrs().Index
		if !isUplink && (podLink != "" || l.Type() != "veth" && l.Type() != "netkit") {
			continue
		}
		switch runsProgram, err := hasIngressProgram(l); {
		case err != nil:
			return dataPlane{}, fmt.Errorf("list the eBPF programs of %s, which takes the capabilities BPF and NET_ADMIN: %w", l.Attrs().Name, err)
		case runsProgram && isUplink:
			uplink = l.Attrs().Name
		case runsProgram:
			podLink = l.Attrs().Name
		}
	}
	if podLink == "" {
		return dataPlane{}, nil
	}
	// A plugin that sends packets past netfilter must also receive the replies itself, so it needs a
	// program on the uplink.
	plane := dataPlane{name: "the network plugin", evidence: "an eBPF program takes the packets of the pod on " + podLink, canRoute: uplink != ""}
	if plane.canRoute {
		plane.evidence += ", and another those that arrive on " + uplink
	}
	return plane, nil
}

// hasIngressProgram reports whether an eBPF program takes a link's incoming packets, through tcx or
// a classic tc filter.
func hasIngressProgram(l netlink.Link) (bool, error) {
	if l.Type() == "netkit" { // this kind of link exists only to run eBPF
		return true, nil
	}
	filters, _ := netlink.FilterList(l, netlink.HANDLE_MIN_INGRESS) // a kernel may have no tc
	if slices.ContainsFunc(filters, func(f netlink.Filter) bool { return f.Type() == "bpf" }) {
		return true, nil
	}
	chain, err := link.QueryPrograms(link.QueryOptions{Target: l.Attrs().Index, Attach: ebpf.AttachTCXIngress})
	if errors.Is(err, unix.EPERM) {
		return false, err
	}
	// Any other error means that the kernel has no tcx, or that the link has gone.
	return err == nil && len(chain.Programs) > 0, nil
}
