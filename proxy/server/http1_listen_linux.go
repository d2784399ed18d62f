package server

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
)

// Listen opens a listener in the calling thread's network namespace. If prepare is
// set, it gets the socket before that is bound.
func Listen(addr netip.AddrPort, prepare func(fd int) error) (*net.TCPListener, error) {
	// The idle timeout does the work of TCP keep-alives, which cost four system calls a connection.
	config := net.ListenConfig{KeepAlive: -1, Control: func(_, _ string, socket syscall.RawConn) (err error) {
		controlErr := socket.Control(func(fd uintptr) {
			// Accepted connections inherit these sizes. Without them the kernel would queue
			// megabytes for a pod that never reads, or as much as that pod's own sysctls allow.
			err = errors.Join(
				syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, ReceiveBuffer),
				syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, SendBuffer))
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
