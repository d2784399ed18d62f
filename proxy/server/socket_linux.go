package server

import (
	"net"

	"golang.org/x/sys/unix"
)

// unacknowledged counts the bytes that the peer has not confirmed, and reports
// whether it still can. A closed socket has none.
func unacknowledged(conn *net.TCPConn) (queued int, open bool) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if queued, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ); queued > 0 {
				_, err := unix.Getpeername(int(fd))
				open = err == nil
			}
		})
	}
	return queued, open
}
