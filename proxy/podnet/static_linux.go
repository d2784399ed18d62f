package podnet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

// These errors are shown to the caller.
var (
	errNoAddress = errors.New("it has no address, by which rules would match it")
	errNotRouted = errors.New("the node does not route its first address through its link, as with macvlan or a network that was disconnected")
	errShared    = errors.New("another container had its address too; restart it")
)

// knownAddress is the address that was first seen in a namespace. A container can change its
// addresses, but is still known by this address. The state directory keeps it for the next process.
type knownAddress struct {
	Addr netip.Addr `json:"address"`
	// Link is the node's end of the link that had the address. It is zero if that
	// link does not end on the node.
	Link nodeLink `json:"link"`
	// Shared is set, permanently, if another container had the address or may have had it.
	Shared bool `json:"shared,omitempty"`

	// atStart is set if the container already had the address when this process
	// started, and no earlier process had seen it.
	atStart bool
	// routed caches a true result of isRouted, until something changes in the namespace.
	routed bool
}

// nodeLink has a name as well as an index, since indexes start again after a reboot.
type nodeLink struct {
	Index int    `json:"index"`
	Name  string `json:"name"`
}

// Static identifies the container in a namespace by its address, as on a Docker host.
type Static struct {
	dir upgrade.Dir
	log *zap.Logger

	mu       sync.Mutex
	known    map[string]*knownAddress // by the namespace's ID
	starting bool
}

// NewStatic takes the directory in which the containers' addresses are kept.
func NewStatic(dir upgrade.Dir, log *zap.Logger) *Static {
	return &Static{dir: dir, log: log, known: map[string]*knownAddress{}}
}

// load returns the addresses that earlier processes have saved.
func (s *Static) load() (kept map[string]*knownAddress, _ error) {
	data, err := os.ReadFile(s.dir.Path(upgrade.CallersFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err == nil {
		err = json.Unmarshal(data, &kept)
	}
	maps.DeleteFunc(kept, func(_ string, c *knownAddress) bool { return c == nil })
	return kept, err
}

// AnyRunning reports whether a container that an earlier process knew still has its link.
func (s *Static) AnyRunning() bool {
	kept, _ := s.load() // start reports the error
	return slices.ContainsFunc(slices.Collect(maps.Values(kept)), (*knownAddress).isRouted)
}

// start reads the addresses of all running containers before any is served. Until then, nobody can
// tell whether two containers have the same address.
func (s *Static) start(running []*Namespace) {
	kept, err := s.load()
	if err != nil {
		s.log.Error("cannot read the containers' addresses; taking those that they have now", zap.Error(err))
	}
	found := map[string]bool{}
	for _, ns := range running {
		found[ns.id] = true
	}
	s.mu.Lock()
	maps.Copy(s.known, kept)
	// A container whose link is still there is running, even if it was not found.
	maps.DeleteFunc(s.known, func(id string, c *knownAddress) bool { return !found[id] && !c.isRouted() })
	s.starting = true
	s.mu.Unlock()
	for _, ns := range running {
		s.refresh(ns)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.starting = false
	s.save()
}

// refresh reads a namespace's addresses now, without waiting for its next reconcile.
func (s *Static) refresh(ns *Namespace) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.fd >= 0 && inside(ns.fd, ns.readRouteEvents) == nil {
		s.observe(ns)
	}
}

// observe records a namespace's first address, once it has had an address.
func (s *Static) observe(ns *Namespace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if known := s.known[ns.id]; known != nil {
		known.routed = false
		return
	}
	if !ns.firstAddr.IsValid() {
		return
	}
	found := &knownAddress{Addr: ns.firstAddr, Link: nodeEnd(ns.fd, ns.firstLink), atStart: s.starting}
	// If container A had the address first and container B appears with it, only B is refused. If both
	// had it at the start, either may have forged it, so both are refused.
	for _, other := range s.known {
		tied := found.atStart && other.atStart
		if other.Addr == found.Addr && (tied || !other.Shared) && other.isRouted() {
			found.Shared = true
			other.Shared = other.Shared || tied && found.isRouted()
		}
	}
	if s.known[ns.id] = found; !s.starting {
		s.save()
	}
}

// nodeEnd returns the node's end of a container's link, or zero. The
// container can forge what its own end says, so the node's end must agree.
func nodeEnd(namespace, index int) nodeLink {
	var link netlink.Link
	if inside(namespace, func() (err error) {
		link, err = netlink.LinkByIndex(index)
		return err
	}) != nil {
		return nodeLink{}
	}
	peer, err := netlink.LinkByIndex(link.Attrs().ParentIndex)
	if err != nil || peer.Attrs().ParentIndex != link.Attrs().Index {
		return nodeLink{}
	}
	if id, err := netlink.GetNetNsIdByFd(namespace); err != nil || id < 0 || id != peer.Attrs().NetNsID {
		return nodeLink{}
	}
	return nodeLink{peer.Attrs().Index, peer.Attrs().Name}
}

// isRouted reports whether the node reaches the address through the link or its bridge.
func (c *knownAddress) isRouted() bool {
	if c.Link.Index == 0 {
		return false
	}
	link, err := netlink.LinkByIndex(c.Link.Index)
	if err != nil || link.Attrs().Name != c.Link.Name {
		return false
	}
	routes, err := netlink.RouteGet(c.Addr.AsSlice())
	return err == nil && len(routes) == 1 && routes[0].Gw == nil && slices.Contains([]int{c.Link.Index, link.Attrs().MasterIndex}, routes[0].LinkIndex)
}

// save writes the addresses to the state directory. s.mu must be held.
func (s *Static) save() {
	data, _ := json.Marshal(s.known) // it holds only addresses, names and numbers, so this cannot fail
	if err := s.dir.Replace(upgrade.CallersFile, data); err != nil {
		s.log.Error("cannot save the containers' addresses; after a restart, a container could be known by one that it has forged", zap.Error(err))
	}
}

func (s *Static) remove(ns *Namespace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.known, ns.id)
}

// find returns the address that a namespace is known by. It may return the address together with an
// error.
func (s *Static) find(ns *Namespace) (netip.Addr, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.known[ns.id]
	switch {
	case c == nil:
		return netip.Addr{}, errNoAddress
	case c.Shared:
		return c.Addr, errShared
	}
	if c.routed = c.routed || c.isRouted(); !c.routed {
		return c.Addr, errNotRouted
	}
	return c.Addr, nil
}

// identify does not wait, since a runtime sets up a container's network before it starts the
// container.
func (s *Static) identify(_ context.Context, ns *Namespace) (policy.Caller, error) {
	addr, err := s.find(ns)
	if errors.Is(err, errNoAddress) {
		s.refresh(ns)
		addr, err = s.find(ns)
	}
	if err != nil {
		return policy.Caller{}, fmt.Errorf("cannot tell which container is in this network namespace: %w", err)
	}
	return policy.Caller{Addr: addr}, nil
}

func (s *Static) addrs(ns *Namespace) []netip.Addr {
	if caller, err := s.identify(context.Background(), ns); err == nil {
		return []netip.Addr{caller.Addr}
	}
	return nil
}

func (s *Static) describe(all []*Namespace) []Resident {
	residents := make([]Resident, len(all))
	for i, ns := range all {
		addr, err := s.find(ns)
		residents[i] = Resident{Namespace: ns, Unknown: err}
		if addr.IsValid() {
			residents[i].Addrs = []netip.Addr{addr}
		}
		if err == nil {
			residents[i].Caller.Addr = addr
		}
	}
	return residents
}
