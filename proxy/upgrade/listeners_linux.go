package upgrade

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/server"
)

// listeners are the TCP sockets that a process holds on the node, by their configured address.
type listeners map[netip.AddrPort]*net.TCPListener

// bind listens on the addresses that no other process has passed on.
func (s listeners) bind(addrs []netip.AddrPort) error {
	for _, addr := range addrs {
		if s[addr] != nil {
			continue
		}
		listener, err := server.Listen(addr, nil)
		switch {
		case errors.Is(err, syscall.EADDRINUSE):
			return fmt.Errorf("%w; stop what holds the port, or choose another with --listen or --admin-listen "+
				"(a running proxy hands over only to one with the same --state-dir)", err)
		case errors.Is(err, syscall.EADDRNOTAVAIL):
			return fmt.Errorf("%w; give --listen or --admin-listen an address that this machine has", err)
		case err != nil:
			return err
		}
		s[addr] = listener
	}
	return nil
}

// adopt keeps the offered listeners that are wanted, and closes the files.
func (s listeners) adopt(addrs []netip.AddrPort, files []*os.File, wanted []netip.AddrPort) {
	for i, file := range files {
		if i < len(addrs) && s[addrs[i]] == nil && slices.Contains(wanted, addrs[i]) {
			// A failure shows when the address is bound instead.
			listener, _ := net.FileListener(file)
			if tcp, ok := listener.(*net.TCPListener); ok {
				s[addrs[i]] = tcp
			}
		}
		_ = file.Close()
	}
}

// keepOnly closes the listeners at all other addresses.
func (s listeners) keepOnly(addrs []netip.AddrPort) {
	for addr, listener := range s {
		if !slices.Contains(addrs, addr) {
			_ = listener.Close()
			delete(s, addr)
		}
	}
}

// share returns listeners that can be closed without closing the sockets.
func (s listeners) share(addrs []netip.AddrPort) []net.Listener {
	shared := make([]net.Listener, len(addrs))
	for i, addr := range addrs {
		_ = s[addr].SetDeadline(time.Time{})
		shared[i] = &sharedListener{listener: s[addr]}
	}
	return shared
}

// sharedListener stops accepting when it is closed, and leaves the socket open.
type sharedListener struct {
	listener *net.TCPListener
	closed   atomic.Bool
	once     sync.Once
}

func (l *sharedListener) Addr() net.Addr { return l.listener.Addr() }

func (l *sharedListener) Accept() (net.Conn, error) {
	conn, err := l.listener.Accept()
	if err != nil && l.closed.Load() {
		return nil, net.ErrClosed
	}
	return conn, err
}

// Close acts once, so that a late call cannot interrupt the socket's next user.
func (l *sharedListener) Close() (err error) {
	l.once.Do(func() {
		l.closed.Store(true)
		err = l.listener.SetDeadline(time.Unix(1, 0))
	})
	return err
}
