package server

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// Accepted connections inherit these sizes from the listener, and the kernel doubles
// them. Nothing can stop a client from filling the receive buffer, so idleCost counts on
// its being small. By default the kernel would queue megabytes for a pod that never reads.
const (
	receiveBufferSize = 2 << 10
	sendBufferSize    = 16 << 10
)

// Listen opens a listener for Serve, in the calling thread's network namespace. If
// prepare is set, it is called with the socket before that is bound.
func Listen(addr netip.AddrPort, prepare func(fd int) error) (*net.TCPListener, error) {
	// The idle timeout does the work of TCP keep-alives, which cost four system calls a connection.
	config := net.ListenConfig{KeepAlive: -1, Control: func(_, _ string, socket syscall.RawConn) (err error) {
		controlErr := socket.Control(func(fd uintptr) {
			err = errors.Join(
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBufferSize),
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, sendBufferSize))
			if err == nil && prepare != nil {
				err = prepare(int(fd))
			}
		})
		return errors.Join(controlErr, err)
	}}
	config.SetMultipathTCP(false) // no client on the node speaks it
	listener, err := config.Listen(context.Background(), "tcp", addr.String())
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

// unacknowledged counts the bytes that the client has not confirmed. A closed socket has none.
func (s socket) unacknowledged() (count int) {
	s.control(func(fd int) { count, _ = unix.IoctlGetInt(fd, unix.SIOCOUTQ) })
	return count
}

// isConnected is false once the client has reset the connection.
func (s socket) isConnected() (connected bool) {
	s.control(func(fd int) {
		_, err := unix.Getpeername(fd)
		connected = err == nil
	})
	return connected
}

// control calls use with the socket's descriptor, unless the socket is closed.
func (s socket) control(use func(fd int)) {
	raw, _ := s.SyscallConn() // fails only for a nil connection
	_ = raw.Control(func(fd uintptr) { use(int(fd)) })
}
