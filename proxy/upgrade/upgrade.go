// Package upgrade hands a node over from an old process to a new one, so that no request
// is lost. It also keeps the state directory, in which the processes find each other.
//
// The process that holds the directory's lock is active, and serves. Every other process
// stands by. It has a copy of the active process's listening sockets on the node, so a
// socket stays open, and queues connections, for as long as any process lives. Listeners
// inside pods are not passed on, because each process opens its own.
//
// A process that stands by keeps a connection to the active process, and tries the lock
// when that connection ends. The old process does not exit after a handover, since kubelet
// would only start it again. It stands by, and carries on if the new process dies.
package upgrade

import (
	"context"
	"net"
	"net/netip"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

// Config holds the settings of one process.
type Config struct {
	Dir Dir
	// Key, if set, is the token key to keep in the directory while the process is active.
	Key []byte
	// Addrs are the TCP addresses to listen on.
	Addrs []netip.AddrPort
	// AlsoClaimed are further addresses to name in the request to take over. The process does not listen on them.
	AlsoClaimed []netip.AddrPort
	// Ready is reached once this process may take over from a running process. If no
	// process is running, this one becomes active at once.
	Ready *lifecycle.Milestone
	// Retired, if set and reached, keeps the process from becoming active again.
	Retired *lifecycle.Milestone
	// ServesPods is false for a process that only holds the lock, as uninstall does.
	ServesPods bool

	// Serve runs while the process is active, and returns when ctx ends. The listeners are
	// in the order of Addrs, and closing one leaves its socket open for the next process.
	//
	// Serve must call tookOver once no pod's request goes to the old process. Until then
	// the old process goes on answering, and no newer process may take over.
	Serve func(ctx context.Context, listeners []net.Listener, tookOver func()) error
	// ServeControl answers on the control socket until the listener is closed.
	ServeControl func(net.Listener)
	// Snapshot makes the state that is handed to a new process.
	Snapshot func() Snapshot
	// Restore, if set, is given the active process's snapshot as soon as that process answers, and
	// again just before this process takes over. The snapshot is nil if it could not be had.
	Restore func(Snapshot)
	// OnStandBy runs when pods' requests have stopped coming to this process, because
	// another process has taken over.
	OnStandBy func()
	Logger    *zap.Logger
}

// Snapshot holds, in named parts, the state of an old process that a new process could not cheaply
// fetch again. It holds secrets, and must never be stored or logged.
type Snapshot map[string][]byte
