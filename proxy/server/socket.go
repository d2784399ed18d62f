package server

import (
	"net"
	"time"
)

// deliveryTimeout is how long a closing connection may leave a reply undelivered.
const deliveryTimeout = 3 * time.Second

// socket is a pod's TCP connection.
type socket struct {
	*net.TCPConn
	transfer transfer
}

// interrupt ends any read or write, so that the connection's goroutine finishes it.
func (s *socket) interrupt() { _ = s.SetDeadline(time.Now()) }

// abort closes the socket, and discards all that the kernel holds for it.
func (s *socket) abort() {
	_ = s.SetLinger(0) // fails only on a closed socket
	_ = s.Close()
}

// finish closes the socket in the usual way, unless a reply stays undelivered: the
// kernel would keep that for minutes, outside the budget. Aborting every time
// would give a reset to clients that read to the end.
func (s *socket) finish() {
	if !s.awaitDelivery() {
		s.abort()
		return
	}
	_ = s.Close()
}

// Unacknowledged is part of http1.Socket.
func (s *socket) Unacknowledged() int {
	queued, _ := unacknowledged(s.TCPConn)
	return queued
}

func (s *socket) awaitDelivery() bool {
	if s.Unacknowledged() == 0 {
		return true
	}
	_ = s.CloseWrite() // a client that reads to the end is waiting for it
	for pause := 250 * time.Microsecond; ; pause *= 2 {
		queued, open := unacknowledged(s.TCPConn)
		if delivered := queued <= 1; delivered || !open || pause > deliveryTimeout { // the FIN counts as one
			return delivered
		}
		time.Sleep(pause)
	}
}
