// Package handover lets the processes that share a state directory take turns at
// serving, so that an upgrade loses no request. It passes on the listening sockets
// that are on the node. In pods, each process opens its own.
//
// Whoever holds the directory's lock is active, and serves. Every other process
// stands by, with a copy of the sockets and a connection to the active one,
// whose end says that the lock may be free. A socket thus stays open, and queues
// connections, for as long as any of them lives. A process that has handed over
// does not exit, since kubelet would only start it again: it stands by, and
// carries on if its successor dies.
package upgrade

import (
	"context"
	"net"
	"net/netip"
	"os"
	"time"

	"go.uber.org/zap"
)

const (
	retryPause = 10 * time.Millisecond
	// checkInterval is how often the active process looks for its files.
	checkInterval = time.Second
	// filesPatience is how long a new process expects it to take to put them back.
	filesPatience = 3 * checkInterval
)

// Config holds the settings of one process.
type Config struct {
	Dir Dir
	// Key, if set, is the token key to keep in the directory while active.
	Key []byte
	// Addrs are the TCP addresses to listen on.
	Addrs []netip.AddrPort
	// Ready is closed once this process may take over from a living one. If
	// there is none, it serves at once.
	Ready <-chan struct{}
	// Retired, once closed, keeps the process from becoming active again.
	Retired <-chan struct{}
	// ServesPods is set unless the process only holds the lock.
	ServesPods bool
	// OnStandBy, if set, runs when another process has been found to serve. From then
	// on, no pod's request comes to this one.
	OnStandBy func()
	// Serve runs while the process is active, and returns when its context ends.
	Serve func(ctx context.Context, sockets Sockets) error
	// Snapshot, if set, makes what a successor gets from Fetch.
	Snapshot func() Snapshot
	Logger   *zap.Logger
}

// Sockets are the active process's listeners. Closing one stops this process
// from accepting, and leaves the socket open for the next.
type Sockets struct {
	// TCP is in the order of Config.Addrs.
	TCP     []net.Listener
	Control net.Listener
	// TookOver must be called once no pod's request goes to the predecessor. Until then,
	// that one goes on answering, and no successor is let in.
	TookOver func()
}

// Snapshot is what a process knows that its successor could not cheaply learn,
// in named parts. It holds secrets, and must never be stored or logged.
type Snapshot map[string][]byte

// Taken reports whether some process is active.
func Taken(ctx context.Context, dir Dir) bool {
	return accepts(dir.Dial(ctx, "unix", ControlSocket))
}

// AwaitFiles gives a running proxy, whose directory has just been emptied, the
// time to put its files back. Otherwise this process would make a second key.
// Such a proxy shows by listening on admin.
func AwaitFiles(ctx context.Context, dir Dir, admin netip.AddrPort) {
	missing := func() bool {
		for _, name := range []string{KeyFile, LockFile, ControlSocket} {
			if _, err := os.Stat(dir.Path(name)); err != nil {
				return true
			}
		}
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, filesPatience)
	defer cancel()
	if missing() && accepts(new(net.Dialer).DialContext(ctx, "tcp", admin.String())) {
		for ctx.Err() == nil && missing() {
			time.Sleep(retryPause)
		}
	}
}

func accepts(conn net.Conn, err error) bool {
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}
