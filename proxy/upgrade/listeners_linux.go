package upgrade

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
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
		if err != nil {
			return fmt.Errorf("%w; give --listen and --admin-listen free ports at addresses of this machine "+
				"(a running proxy hands its ports over only to a proxy with the same --state-dir)", err)
		}
		s[addr] = listener
	}
	return nil
}

// adopt copies the offered listeners that are wanted.
func (s listeners) adopt(offer message, wanted []netip.AddrPort) {
	for i, addr := range offer.Addrs {
		if i < len(offer.files) && s[addr] == nil && slices.Contains(wanted, addr) {
			// If this fails, bind tries the address, and reports its own error.
			listener, _ := net.FileListener(offer.files[i])
			if tcp, ok := listener.(*net.TCPListener); ok {
				s[addr] = tcp
			}
		}
	}
}

// keepOnly closes every listener whose address is not in addrs.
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
		shared[i] = sharedListener{s[addr]}
	}
	return shared
}

// sharedListener stops accepting when it is closed, and leaves the socket open. It sets a
// deadline in the past to do that.
type sharedListener struct{ *net.TCPListener }

func (l sharedListener) Close() error { return l.SetDeadline(time.Unix(1, 0)) }

func (l sharedListener) Accept() (net.Conn, error) {
	conn, err := l.TCPListener.Accept()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, net.ErrClosed
	}
	return conn, err
}
