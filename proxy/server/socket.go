package server

import (
	"io"
	"net"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

const (
	// deliveryTimeout is how long a closing connection may leave a reply undelivered.
	deliveryTimeout = 3 * time.Second
	// A refused client may go on sending this much, for this long.
	maxDiscarded   = 1 << 20
	discardTimeout = 500 * time.Millisecond
)

// socket is a pod's TCP connection.
type socket struct{ *net.TCPConn }

// discardInput lets a refused client finish sending. Closing a socket that has unread
// bytes resets the connection, and the client could then lose the refusal.
func (s socket) discardInput() {
	if s.CloseWrite() != nil {
		return
	}
	_ = s.SetReadDeadline(time.Now().Add(discardTimeout))
	buffer := make([]byte, readBufferSize) // io.Discard's buffers are too large for the memory budget
	for range maxDiscarded / len(buffer) {
		if _, err := io.ReadFull(s, buffer); err != nil {
			return
		}
	}
}

// closeWhenDelivered closes the socket in the usual way, or aborts it if a reply stays undelivered.
// The kernel would keep that reply for minutes, outside the memory budget. It does not always
// abort, because a client that reads to the end would then get a reset.
func (s socket) closeWhenDelivered() {
	if s.unacknowledged() > 0 {
		_ = s.CloseWrite() // a client that reads to the end is waiting for this
		backoff := lifecycle.Backoff{First: 250 * time.Microsecond, Max: deliveryTimeout / 4}
		const fin = 1 // the kernel counts it as a byte
		for start, tries := time.Now(), 1; s.unacknowledged() > fin; tries++ {
			if !s.isConnected() || time.Since(start) > deliveryTimeout {
				s.abort()
				return
			}
			time.Sleep(backoff.Delay(tries))
		}
	}
	_ = s.Close()
}

// abort closes the socket, and discards all that the kernel holds for it.
func (s socket) abort() {
	_ = s.SetLinger(0) // fails only on a closed socket
	_ = s.Close()
}
