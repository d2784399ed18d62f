package fence

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// notifications are the netlink messages after which a mechanism needs a look.
type notifications struct {
	protocol int
	groups   uint32
	matter   func(messages []byte) bool
}

// watch signals changed after each notification that matters, until ctx ends. It
// also signals whenever some may have been missed, and so once at the start.
func (n notifications) watch(ctx context.Context, changed chan<- struct{}, log *zap.Logger) {
	signal := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	for retry := firstRetry; ; retry = min(2*retry, lastRetry) {
		err := n.follow(ctx, signal)
		if ctx.Err() != nil {
			return
		}
		log.Warn("cannot follow the kernel's changes; trying again", zap.Error(err))
		signal()
		select {
		case <-ctx.Done():
		case <-time.After(retry):
		}
	}
}

// follow reads the socket itself. The libraries decode every message, of which a
// restore of kube-proxy's rules sends thousands, and give up when some are lost.
func (n notifications) follow(ctx context.Context, signal func()) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, n.protocol)
	if err != nil {
		return fmt.Errorf("open a netlink socket: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	defer socket.Close()
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: n.groups}); err != nil {
		return fmt.Errorf("subscribe to netlink, which takes the capability NET_ADMIN: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Now()) })()
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	buffer, missed := make([]byte, 16<<10), true
	var failure error
	err = raw.Read(func(uintptr) (done bool) {
		for ctx.Err() == nil {
			switch size, err := unix.Read(fd, buffer); {
			case errors.Is(err, unix.EAGAIN):
				if missed {
					missed = false
					signal()
				}
				return false
			case errors.Is(err, unix.ENOBUFS):
				// The kernel reports an overflow once, and then discards in silence
				// until the queue is empty. So one more signal has to follow that.
				missed = true
				signal()
			case errors.Is(err, unix.EINTR):
			case err != nil:
				failure = err
				return true
			case size == len(buffer) || n.matter(buffer[:size]):
				signal()
			}
		}
		return true
	})
	return errors.Join(err, failure)
}
