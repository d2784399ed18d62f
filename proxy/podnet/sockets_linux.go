package podnet

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// sockets holds the proxy's descriptors in a namespace. Each descriptor keeps the namespace alive.
type sockets struct {
	// mu is held while the namespace is written to, and protects the other fields.
	mu sync.Mutex
	// fd is the namespace itself, or -1 once it is closed.
	fd int
	// listeners has one listener for each of families. A kernel without IPv6 has only the first.
	listeners      []*listener
	nestedListener *listener
	// tableEvents and routeEvents get the kernel's notifications. They are 0 until opened.
	tableEvents, routeEvents int
	// tablesStale is set while the tables must be written, whatever the notifications say.
	tablesStale bool
	// tablesChanged is set once another program has changed the tables.
	tablesChanged bool
	// firstAddr is the first address that was seen in the namespace, on the link firstLink.
	firstAddr netip.Addr
	firstLink int
}

// listen opens whichever of the sockets are missing, and starts to serve new listeners.
func (s *sockets) listen(serve func(*listener) error) (err error) {
	if s.tableEvents == 0 {
		if s.tableEvents, err = subscribe(unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES); err != nil {
			return err
		}
	}
	if err := s.readRouteEvents(); err != nil {
		return err
	}
	for _, f := range families[len(s.listeners):] {
		l, err := listen(f.addr, onLoopback, wasSteered)
		if f.addr.Is6() && errors.Is(err, unix.EAFNOSUPPORT) {
			break
		} else if err != nil {
			return err
		}
		if err := serve(l); err != nil {
			return errors.Join(err, l.Close())
		}
		s.listeners, s.tablesStale = append(s.listeners, l), true
	}
	return nil
}

// steer sends the pod's requests to the listeners, and reports whether it undid another
// program's change. The routes come last, so that no request is routed before the tables exist.
func (s *sockets) steer() (repaired bool, err error) {
	in := families[:len(s.listeners)]
	s.readTableEvents(0)
	if s.tablesStale || s.tablesChanged {
		repaired = s.tablesChanged
		if err := s.writeTables(in); err != nil {
			s.tablesChanged = true // the next attempt then starts from nothing
			return false, err
		}
	}
	missing, err := addRoutes(in)
	return repaired || missing, err
}

func (s *sockets) writeTables(in []family) error {
	var nestedPort uint16
	if s.nestedListener != nil {
		nestedPort = s.nestedListener.port()
	}
	return withTables(func(c *nftables.Conn, sender uint32) error {
		for i, f := range in {
			if s.tablesChanged {
				queueDelete(c, f.table(tableName))
				queueDelete(c, f.table(nestedTableName))
			}
			f.queueSteering(c, s.listeners[i].port(), nestedPort)
		}
		if err := c.Flush(); err != nil {
			return err
		}
		s.tablesStale, s.tablesChanged = false, false
		s.readTableEvents(sender)
		return nil
	})
}

// readTableEvents notes whether another program has changed the proxy's tables. It ignores the
// changes from the netlink address ours, unless that is zero.
func (s *sockets) readTableEvents(ours uint32) {
	lost := readEvents(s.tableEvents, func(m syscall.NetlinkMessage) {
		if (ours == 0 || m.Header.Pid != ours) && m.Header.Type&0xff != unix.NFT_MSG_NEWGEN && bytes.Contains(m.Data, []byte(tableName)) {
			s.tablesChanged = true
		}
	})
	s.tablesStale = s.tablesStale || lost
}

func (s *sockets) allListeners() []*listener {
	if s.nestedListener == nil {
		return s.listeners
	}
	return append(slices.Clone(s.listeners), s.nestedListener)
}

// close closes all that the proxy holds in the namespace.
func (s *sockets) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fd < 0 {
		return
	}
	for _, l := range s.allListeners() {
		_ = l.Close()
	}
	if events := s.tableEvents; events != 0 {
		closeLater(func() { _ = unix.Close(events) })
	}
	if s.routeEvents != 0 {
		_ = unix.Close(s.routeEvents)
	}
	_ = unix.Close(s.fd)
	s.fd = -1
}

// visit runs work inside the namespace. It holds no lock meanwhile, so work may wait.
func (s *sockets) visit(work func() error) error {
	return onThread(func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		return unix.Setns(s.fd, unix.CLONE_NEWNET)
	}, work)
}

func (s *sockets) dial(ctx context.Context, target netip.AddrPort) (conn net.Conn, err error) {
	err = s.visit(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", target.String())
		return err
	})
	return conn, err
}

// CheckKernel enters a scratch namespace, and so finds out whether pods can be entered.
// It also has the kernel load its modules, which would take the first pod too long.
func CheckKernel() error {
	scratch := sockets{fd: -1}
	defer scratch.close()
	err := onThread(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if scratch.fd, err = openThreadNamespace(); err != nil {
			return err
		}
		if err := scratch.listen(func(*listener) error { return nil }); err != nil {
			return err
		}
		_, err = scratch.steer()
		return err
	})
	if err != nil {
		return fmt.Errorf("no pod can be entered on this node: %w", err)
	}
	return nil
}
