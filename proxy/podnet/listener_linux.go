package podnet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/server"
)

// A listener on port 80 would stop the pod from binding that port on every address. The pod or the
// old process may have taken firstPort, so the ports up to lastPort are tried too.
const firstPort, lastPort = 8169, 8176

// rejectionDelay bounds the work that connections from outside the pod can cause,
// since no pod's limits cover them.
const rejectionDelay = 5 * time.Millisecond

// acceptTimeout is how long a listener keeps its goroutine after a connection.
const acceptTimeout = 10 * time.Millisecond

// listener is a listener in a pod. It closes each connection for which admits returns false.
type listener struct {
	*net.TCPListener
	admits func(net.Conn) bool
}

// Accept fails with net.ErrClosed when the listener is idle, which ends its goroutine. See idleListeners.
func (l *listener) Accept() (net.Conn, error) {
	for {
		_ = l.SetDeadline(time.Now().Add(acceptTimeout))
		conn, err := l.AcceptTCP()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, net.ErrClosed
		} else if err != nil {
			return nil, err
		}
		if l.admits(conn) {
			return conn, nil
		}
		_ = conn.SetLinger(0)
		_ = conn.Close()
		time.Sleep(rejectionDelay)
	}
}

func (l *listener) port() uint16 { return l.Addr().(*net.TCPAddr).AddrPort().Port() }

// wasSteered reports whether the rules sent a connection to the listener. It is false if the client
// dialled the listener's own port. In a pod that has the metadata address itself, a mesh's sidecar
// could send a neighbour's request to that port.
func wasSteered(conn net.Conn) bool {
	return conn.LocalAddr().(*net.TCPAddr).Port == providers.MetadataPort
}

// listen opens a listener in the thread's namespace, at the first free port.
func listen(addr netip.Addr, prepare func(fd int) error, admits func(net.Conn) bool) (*listener, error) {
	for port := uint16(firstPort); ; port++ {
		if port > lastPort {
			port = 0 // the kernel picks a free port
		}
		socket, err := server.Listen(netip.AddrPortFrom(addr, port), prepare)
		if err == nil {
			return &listener{socket, admits}, nil
		}
		if port == 0 || !errors.Is(err, unix.EADDRINUSE) {
			return nil, err
		}
	}
}

// onLoopback lets a socket take an address that is not the pod's. It also ties the
// socket to lo, so that no neighbour reaches it whatever becomes of the rules.
func onLoopback(fd int) error {
	return errors.Join(unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, loopbackIndex))
}

func (l *listener) hasQueue() (waiting bool) {
	if raw, err := l.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			waiting = ready > 0 || err != nil
		})
	}
	return waiting
}

// idleListeners waits for connections on behalf of all listeners that are idle. A
// goroutine for each listener would be most of the memory that an idle pod costs.
type idleListeners struct {
	epoll int

	mu sync.Mutex
	// waiting maps each idle listener's descriptor to the function that serves it.
	waiting map[int]func()
}

// idle is shared by the whole process, and is never closed.
var idle = sync.OnceValues(func() (*idleListeners, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err == nil {
		err = unix.SetNonblock(epoll, true) // so that Go's own poller waits for it
	}
	if err != nil {
		return nil, fmt.Errorf("wait for connections: %w", err)
	}
	all := &idleListeners{epoll: epoll, waiting: map[int]func(){}}
	raw, err := os.NewFile(uintptr(epoll), "listeners").SyscallConn()
	if err != nil {
		return nil, err
	}
	go func() { _ = raw.Read(all.wake) }() // it never ends
	return all, nil
})

func (all *idleListeners) wake(uintptr) (done bool) {
	for keys := epollWait(all.epoll, 0); len(keys) > 0; keys = epollWait(all.epoll, 0) {
		all.mu.Lock()
		for _, fd := range keys {
			if serve := all.waiting[int(fd)]; serve != nil {
				delete(all.waiting, int(fd))
				go serve()
			}
		}
		all.mu.Unlock()
	}
	return false
}

// serveOnDemand calls serve whenever a connection waits. That call ends when the
// listener has been idle for a moment, because Accept then says that it is closed.
func (l *listener) serveOnDemand(serve func()) error {
	all, err := idle()
	if err != nil {
		return err
	}
	raw, _ := l.SyscallConn() // fails only for a nil listener
	closed := raw.Control(func(fd uintptr) {
		all.mu.Lock()
		defer all.mu.Unlock()
		all.waiting[int(fd)] = func() {
			serve()
			_ = l.serveOnDemand(serve) // the second time, it fails only if the listener is closed
		}
		err = epollArm(all.epoll, int(fd), unix.EPOLLIN|unix.EPOLLONESHOT, uint64(fd))
	})
	return errors.Join(closed, err)
}

func (l *listener) Close() error {
	raw, _ := l.SyscallConn()
	if all, err := idle(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			all.mu.Lock()
			defer all.mu.Unlock()
			delete(all.waiting, int(fd))
		})
	}
	return l.TCPListener.Close()
}
