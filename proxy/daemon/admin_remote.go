package daemon

import (
	"net"
	"net/http"
	"slices"
	"sync"
)

// maxRemote is how many connections from other addresses are kept at a time.
// Pods may be able to reach the admin port, and a request can take the parser
// half a megabyte.
const maxRemote = 12

// remotes bounds the connections that do not come from the node itself, as
// kubelet's probes do. The oldest makes room, since a scrape is over in a moment.
type remotes struct {
	mu    sync.Mutex
	conns []net.Conn
}

func (r *remotes) track(conn net.Conn, state http.ConnState) {
	from, isTCP := conn.RemoteAddr().(*net.TCPAddr)
	if !isTCP || from.IP.Equal(conn.LocalAddr().(*net.TCPAddr).IP) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch state {
	case http.StateNew:
		if len(r.conns) == maxRemote {
			oldest := r.conns[0].(*net.TCPConn)
			_ = oldest.SetLinger(0) // or the kernel would keep an unread reply
			_ = oldest.Close()
			r.conns = r.conns[1:]
		}
		r.conns = append(r.conns, conn)
	case http.StateClosed:
		r.conns = slices.DeleteFunc(r.conns, func(other net.Conn) bool { return other == conn })
	}
}
