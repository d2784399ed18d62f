package server

import (
	"bytes"
	"maps"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// replyTimeout is how long a client may leave a reply unread.
	replyTimeout = 10 * time.Second
	// maxCopiedBody holds any credential. A larger body is sent from where it is, because the pool's
	// buffers keep their size and are outside the memory budget.
	maxCopiedBody = 8 << 10
)

// Without this pool and readBuffers, a request would take about 7% more processor time.
var replyBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// writeReply sends a reply in one write. The request is nil if none could be read.
// If last is set, the reply tells the client that the connection ends.
func writeReply(to socket, r *http.Request, reply *providers.Reply, last bool) error {
	out := replyBuffers.Get().(*bytes.Buffer)
	defer replyBuffers.Put(out)
	out.Reset()

	now := time.Now()
	out.WriteString("HTTP/1.1 " + strconv.Itoa(reply.Status) + " " + http.StatusText(reply.Status) + "\r\n")
	_ = reply.Header.Write(out) // cannot fail in memory; it also keeps a value from starting a new line
	out.WriteString("Date: ")
	out.Write(now.UTC().AppendFormat(out.AvailableBuffer(), http.TimeFormat))
	out.WriteString("\r\nContent-Length: " + strconv.Itoa(len(reply.Body)) + "\r\n")
	switch {
	case last:
		out.WriteString("Connection: close\r\n")
	case r.ProtoMinor == 0:
		out.WriteString("Connection: keep-alive\r\n")
	}
	out.WriteString("\r\n")

	_ = to.SetWriteDeadline(now.Add(replyTimeout)) // if this fails, so does the write
	switch {
	case r != nil && r.Method == http.MethodHead:
	case len(reply.Body) > maxCopiedBody:
		_, err := (&net.Buffers{out.Bytes(), reply.Body}).WriteTo(to.TCPConn)
		return err
	default:
		out.Write(reply.Body)
	}
	_, err := to.Write(out.Bytes())
	return err
}

// withHeader returns a reply with one more header. It makes a copy, since other requests may share
// the reply.
func withHeader(reply *providers.Reply, name, value string) *providers.Reply {
	copied := *reply
	copied.Header = http.Header{name: {value}}
	maps.Copy(copied.Header, reply.Header)
	return &copied
}
