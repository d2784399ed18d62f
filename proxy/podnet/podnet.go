// Package podnet listens inside each pod's network namespace. The socket that
// accepts a connection says which pod it is from, so there is no source address
// to forge or to reuse.
package podnet

import (
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const (
	// identifyTimeout is how long a request waits for its pod to be known. It is short
	// enough that a client with a timeout of one second still reads the refusal.
	identifyTimeout = 900 * time.Millisecond
	// listInterval is how often an unknown caller can cause the CNI cache to be listed.
	listInterval = 100 * time.Millisecond
)

// DefaultDirs returns the folders in which container runtimes mount namespaces.
func DefaultDirs() []string { return []string{"/var/run/netns", "/var/run/docker/netns"} }

// Config holds a Network's settings.
type Config struct {
	// Dirs are the folders in which namespaces are mounted. They need not exist yet.
	Dirs []string
	// Callers is a *Kubernetes or a *Static.
	Callers Callers
	// Serve accepts a namespace's connections until Accept fails with net.ErrClosed, which
	// also happens when the listener is idle. Serve is called again at the next connection.
	// If nested is set, the connections come from containers that are nested in the pod.
	Serve func(listener net.Listener, ns *Namespace, nested bool)
	// Disconnect aborts a namespace's connections.
	Disconnect func(*Namespace)
	// ServesNested reports whether containers nested in a caller are served as that caller.
	ServesNested func(policy.Caller) bool
	// OnRepair is called after a pod's change to its rules was undone.
	OnRepair func()
	Logger   *zap.Logger
}

// Callers says which pod or container is in each namespace.
type Callers interface {
	// identify names the caller of a request. It may wait briefly, but not if ctx has
	// ended. Its errors are shown to the caller.
	identify(ctx context.Context, ns *Namespace) (policy.Caller, error)
	// addrs returns the addresses of a namespace from which a request has come.
	addrs(ns *Namespace) []netip.Addr
	// describe returns a Resident for each namespace, in the same order.
	describe(all []*Namespace) []Resident

	// start is called with the namespaces that are there when Run begins.
	start(running []*Namespace)
	// observe is called after each change in a namespace, with that namespace's lock held.
	observe(ns *Namespace)
	// remove is called when a namespace has gone.
	remove(ns *Namespace)
}

// Resident describes the pod or container in a namespace, for reports.
type Resident struct {
	Namespace *Namespace
	// If the caller is not known, Caller is zero and Unknown says why.
	Caller  policy.Caller
	Unknown error
	Addrs   []netip.Addr
	// Record is the file of the CNI cache that names the pod.
	Record string
	// Since is when the runtime gave a pod its network.
	Since time.Time
}

// String is NAMESPACE/POD or a container's address. For an unknown caller it is the namespace's path.
func (r Resident) String() string {
	if r.Unknown != nil {
		return r.Namespace.Path()
	}
	return r.Caller.Identity().String()
}

// Network holds the network namespaces of a node's pods.
type Network struct {
	Priority
	cfg     Config
	changed lifecycle.Broadcast
	// serving counts the calls of Config.Serve that have yet to return.
	serving atomic.Int64

	mu sync.Mutex
	// namespaces is keyed by inode. The kernel cannot reuse an inode while the proxy holds its
	// namespace open.
	namespaces map[uint64]*Namespace
	// runner is nil except during Run.
	runner *runner
}

// New makes a Network, which changes nothing until Run is called.
func New(cfg Config) *Network { return &Network{cfg: cfg, namespaces: map[uint64]*Namespace{}} }

// Next returns a channel that is closed when a namespace is entered, fails, or is unmounted.
func (n *Network) Next() <-chan struct{} { return n.changed.Next() }

func (n *Network) all() []*Namespace {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.namespaces))
}

// Entered counts the namespaces in which the proxy listens.
func (n *Network) Entered() int {
	return len(slices.DeleteFunc(n.all(), func(ns *Namespace) bool { return !ns.entered.Load() }))
}

// Residents describes every namespace that Run has found.
func (n *Network) Residents() []Resident { return n.cfg.Callers.describe(n.all()) }
