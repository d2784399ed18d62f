package doctor

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// dataPlane is what the kernel shows of a network plugin that runs eBPF. Its own
// settings, which decide whether it skips netfilter, cannot be read from here.
type dataPlane struct {
	// name is empty if there is no sign of one.
	name     string
	evidence string
	// canRoute is false for programs on pods' links alone, such as a policy engine's.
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
	if l.Type() == "netkit" { // which exists to run one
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
	// Any other error is of a kernel without tcx, or a link that has gone.
	return err == nil && len(chain.Programs) > 0, nil
}
