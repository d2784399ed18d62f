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

	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// checkEBPF asks whether pods' packets can skip netfilter, and with it the fence's tables,
// on a node that has no uplink guard to stop them. Pods are served either way.
func checkEBPF(n *node) finding {
	plane, err := n.findDataPlane()
	if err != nil {
		return notChecked("%v", err)
	}
	state, err := n.fence()
	if err != nil {
		return notChecked("%v", err)
	}
	guarded := len(guardProblems(state)) == 0
	switch {
	case plane.name == "" && plane.unread != nil && !guarded:
		return notChecked("%v", plane.unread)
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

// ciliumMasqueradesInNetfilter rules out eBPF host routing, which Cilium uses only
// when it masquerades in eBPF too.
func (n *node) ciliumMasqueradesInNetfilter() bool {
	fw, _ := n.firewall() // rules that cannot be read are no evidence
	masquerades := func(r rule) bool { return bytes.Contains(r.comment, []byte("cilium masquerade non-cluster")) }
	return len(fw.tablesWithRule("nat", "CILIUM_POST_nat", masquerades)) > 0
}

// dataPlane is what the kernel shows of a network plugin that runs eBPF. The plugin's
// settings, which decide whether it skips netfilter, cannot be read from here.
type dataPlane struct {
	// name is empty if there is no sign of such a plugin.
	name     string
	evidence string
	// canRoute is false if only pods' links have programs, as with a network policy engine.
	canRoute bool
	// unread is why links' programs could not be listed.
	unread error
}

func (n *node) findDataPlane() (dataPlane, error) {
	node, err := n.network()
	switch {
	case err != nil:
		return dataPlane{}, err
	case node.has("cilium_host"):
		return dataPlane{name: "Cilium", evidence: "the link cilium_host exists", canRoute: true}, nil
	case node.has("bpfin.cali"):
		return dataPlane{name: "Calico's eBPF data plane", evidence: "the link bpfin.cali exists", canRoute: true}, nil
	}
	var plane dataPlane
	runsProgram := func(l netlink.Link) bool {
		has, err := hasIngressProgram(l)
		if err != nil {
			plane.unread = fmt.Errorf("list the eBPF programs of %s, which takes the capabilities BPF and NET_ADMIN: %w", l.Attrs().Name, err)
		}
		return has
	}
	i := slices.IndexFunc(node.podLinks, runsProgram)
	if i < 0 {
		return plane, nil
	}
	plane.name, plane.evidence = "the network plugin", fmt.Sprintf("an eBPF program takes the packets of the pod on %s", node.podLinks[i].Attrs().Name)
	// A plugin that sends past netfilter has to take the replies in itself.
	if plane.canRoute = node.uplink != nil && runsProgram(node.uplink); plane.canRoute {
		plane.evidence += ", and another those that arrive on " + node.uplink.Attrs().Name
	}
	return plane, nil
}

// hasIngressProgram looks at tcx, and at classic tc filters.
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
