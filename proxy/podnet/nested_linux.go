package podnet

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

// UpdateNested serves, or stops serving, the nested containers of these residents, as
// Config.ServesNested now says. It does not block.
func (n *Network) UpdateNested(residents []Resident) {
	n.mu.Lock()
	r := n.runner
	n.mu.Unlock()
	if r != nil {
		for _, ns := range r.markNested(residents) {
			r.enqueue(ns)
		}
	}
}

// markNested notes which namespaces serve nested containers. It returns the namespaces
// whose setting has changed.
func (r *runner) markNested(residents []Resident) (changed []*Namespace) {
	for _, resident := range residents {
		if wanted := resident.Unknown == nil && r.cfg.ServesNested(resident.Caller); resident.Namespace.nested.Swap(wanted) != wanted {
			changed = append(changed, resident.Namespace)
		}
	}
	return changed
}

// openNested opens or closes the listener for nested containers. It runs inside the namespace.
func (r *runner) openNested(ns *Namespace) error {
	switch wanted := ns.nested.Load(); {
	case wanted == (ns.nestedListener != nil):
		return nil
	case wanted:
		// The rule redirects to the bridge's own address, so this listens on all of them.
		bridges := &bridges{network: r.Network, ns: ns}
		l, err := listen(netip.IPv4Unspecified(), nil, func(conn net.Conn) bool {
			return ns.sockets.visit(func() error { return bridges.check(conn) }) == nil
		})
		if err != nil {
			return err
		}
		if err := r.serve(l, ns, true); err != nil {
			return errors.Join(err, l.Close())
		}
		ns.nestedListener = l
	default:
		_ = ns.nestedListener.Close()
		ns.nestedListener = nil
	}
	ns.tablesStale = true
	return nil
}

var errNotNested = errors.New("the connection may be from outside the pod")

// bridges checks that a connection comes from one of a pod's nested containers, and not from
// outside the pod. Only the listener's goroutine uses it.
type bridges struct {
	network *Network
	ns      *Namespace
	// checked holds the bridge ports that were last checked. leadOut is set if any of them leads to
	// the node or to another pod.
	checked []port
	leadOut bool
}

// port is a link's index, and the id of the namespace at its other end.
type port struct{ index, peer int }

// check fails unless a connection comes from a nested container. The client has completed
// a handshake, so it is on the link to which our packets for it are routed. That link must
// be a bridge, with no port that leads out of the pod. check runs inside the namespace.
func (b *bridges) check(conn net.Conn) error {
	local, remote := conn.LocalAddr().(*net.TCPAddr), conn.RemoteAddr().(*net.TCPAddr)
	if remote.Zone != "" || local.Zone != "" {
		return errNotNested // the routes do not say which link a link-local address is on
	}
	routes, err := netlink.RouteGetWithOptions(remote.IP, &netlink.RouteGetOptions{SrcAddr: local.IP})
	if err != nil || len(routes) != 1 || routes[0].Gw != nil || routes[0].Via != nil {
		return errNotNested
	}
	links, err := netlink.LinkList()
	if err != nil {
		return err
	}
	bridge := routes[0].LinkIndex
	if !slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().Index == bridge && l.Type() == "bridge" }) {
		return errNotNested
	}
	var ports []port
	for _, link := range links {
		if attrs := link.Attrs(); attrs.MasterIndex == bridge {
			// A veth whose peer is in the pod itself has no id, and could lead to any other link.
			if link.Type() != "veth" || attrs.NetNsID < 0 {
				return errNotNested
			}
			ports = append(ports, port{attrs.Index, attrs.NetNsID})
		}
	}
	if !slices.Equal(ports, b.checked) {
		outside, err := b.network.outsideIDs(b.ns)
		if err != nil {
			return err
		}
		b.checked, b.leadOut = ports, slices.ContainsFunc(ports, func(p port) bool { return slices.Contains(outside, p.peer) })
	}
	if b.leadOut {
		return errNotNested
	}
	return nil
}

// outsideIDs returns the ids by which the thread's namespace knows the node and the other pods.
func (n *Network) outsideIDs(own *Namespace) ([]int, error) {
	node, _ := nodeNamespace() // a thread gets here only if that is open
	id, err := netlink.GetNetNsIdByFd(node)
	ids := []int{id}
	for _, ns := range n.all() {
		if ns == own || err != nil {
			continue
		}
		ns.mu.Lock()
		// This fails for a pod that is being closed. The connection is then rightly rejected, since a
		// port could still lead to that pod.
		id, err = netlink.GetNetNsIdByFd(ns.fd)
		ids = append(ids, id)
		ns.mu.Unlock()
	}
	return ids, err
}
