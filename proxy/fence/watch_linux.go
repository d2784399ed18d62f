package fence

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A topic chooses the netlink notifications after which a part of the fence must be checked.
type topic struct {
	protocol int
	groups   uint32
	relevant func(messages []byte) bool
}

// A watcher waits for a topic's notifications. It reads the socket itself, because the
// libraries decode every message, and give up when messages are lost. A restore of
// kube-proxy's rules sends thousands.
type watcher struct {
	topic
	socket *os.File
	buffer []byte
	// overflowed is set from an overflow until the queue is empty. The kernel reports an overflow
	// once, and then discards notifications silently until the queue is empty.
	overflowed bool
}

func newWatcher(t topic) (*watcher, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, t.protocol)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: t.groups}); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("subscribe to netlink, which takes the capability NET_ADMIN: %w", err)
	}
	return &watcher{topic: t, socket: os.NewFile(uintptr(fd), "netlink"), buffer: make([]byte, 16<<10)}, nil
}

// close may be called more than once. It makes wait return an error.
func (w *watcher) close() { w.socket.Close() }

// wait reports whether a relevant notification came, or may have been lost, before the
// timeout passed. A timeout of zero is no timeout.
func (w *watcher) wait(timeout time.Duration) (changed bool, err error) {
	var deadline time.Time
	if timeout > 0 {
		deadline = time.Now().Add(timeout)
	}
	_ = w.socket.SetReadDeadline(deadline) // a closed socket fails the read too
	raw, err := w.socket.SyscallConn()
	if err != nil {
		return false, err
	}
	waitErr := raw.Read(func(fd uintptr) (done bool) {
		changed, err = w.drain(int(fd))
		return changed || err != nil
	})
	if errors.Is(waitErr, os.ErrDeadlineExceeded) {
		return false, nil
	}
	return changed, cmp.Or(err, waitErr)
}

// drain reads the queued notifications. It gives up on a flood, which must not delay a repair, and
// then reports a change in case any unread notification is relevant.
func (w *watcher) drain(fd int) (changed bool, err error) {
	changed = w.overflowed
	for range 1024 {
		switch size, err := unix.Read(fd, w.buffer); {
		case errors.Is(err, unix.EAGAIN):
			w.overflowed = false
			return changed, nil
		case errors.Is(err, unix.ENOBUFS):
			w.overflowed, changed = true, true
		case err != nil:
			return false, fmt.Errorf("read a netlink socket: %w", err)
		default:
			truncated := size == len(w.buffer)
			changed = changed || truncated || w.relevant(w.buffer[:size])
		}
	}
	return true, nil
}
