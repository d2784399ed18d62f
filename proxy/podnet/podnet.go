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
	// maxWait leaves a client with a timeout of one second time to read the refusal.
	maxWait = 900 * time.Millisecond
	// lookInterval bounds the work that an unknown caller can cause.
	lookInterval = 100 * time.Millisecond
)

// DefaultDirs returns the folders in which container runtimes mount namespaces.
func DefaultDirs() []string { return []string{"/var/run/netns", "/var/run/docker/netns"} }

// Config holds a Network's settings.
type Config struct {
	// Dirs are the folders in which namespaces are mounted. They need not exist yet.
	Dirs []string
	// Callers is from Kubernetes or Static.
	Callers Callers
	// Serve accepts a namespace's connections until Accept fails with net.ErrClosed. It is
	// called again for the same listener when more come. If nested is set,
	// they come from containers that are nested in the pod.
	Serve func(listener net.Listener, ns *Namespace, nested bool)
	// Disconnect aborts a namespace's connections.
	Disconnect func(*Namespace)
	// ServesNested reports whether containers nested in a caller are served as that caller.
	ServesNested func(policy.Caller) bool
	// OnRepair is called after a pod's change to its rules was undone.
	OnRepair func()
	Logger   *zap.Logger
}

// Callers says whose each namespace is.
type Callers interface {
	// identify is for a namespace from which a request has come. Unless ctx has
	// ended, it may wait briefly. Its errors are shown to the caller.
	identify(ctx context.Context, ns *Namespace) (policy.Caller, error)
	// addrs returns the addresses of a namespace from which a request has come.
	addrs(ns *Namespace) []netip.Addr
	// describe says what is known of each namespace now.
	describe(all []*Namespace) []Resident

	// start is called with the namespaces that are there when Run begins.
	start(running []*Namespace)
	// observe is called after each change in a namespace, with that namespace's lock held.
	observe(ns *Namespace)
	// forget is called when a namespace has gone.
	forget(ns *Namespace)
}

// Resident is the caller in a namespace.
type Resident struct {
	Namespace *Namespace
	// Caller is set unless Unknown says why it is not.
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

// Network is the namespaces of a node's pods.
type Network struct {
	Priority
	cfg     Config
	changed lifecycle.Broadcast
	// serving counts the calls of Config.Serve that have yet to return.
	serving atomic.Int64

	mu sync.Mutex
	// namespaces is keyed by inode. The kernel cannot reuse one while we hold it open.
	namespaces map[uint64]*Namespace
	// keeper is nil except during Run.
	keeper *keeper
}

// New touches nothing.
func New(cfg Config) *Network { return &Network{cfg: cfg, namespaces: map[uint64]*Namespace{}} }

// Next is closed when a namespace is next entered, fails to be, or goes.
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
