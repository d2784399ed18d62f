package server

import (
	"bytes"
	"cmp"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// Response is an http.ResponseWriter that sends a reply whole, in one write. Its
// zero value is ready, and it is used again for each request of its connection.
type Response struct {
	status int
	header http.Header
	// shared is more of the header, which is not ours to change.
	shared http.Header
	body   []byte
}

// Header returns the fields that are particular to this reply.
func (w *Response) Header() http.Header {
	if w.header == nil {
		w.header = http.Header{}
	}
	return w.header
}

// WriteHeader sets the status.
func (w *Response) WriteHeader(status int) { w.status = status }

// Write adds to the body.
func (w *Response) Write(part []byte) (int, error) {
	w.body = append(w.body, part...)
	return len(part), nil
}

// Set takes a reply that others may be sending too. It copies nothing.
func (w *Response) Set(status int, header http.Header, body []byte) {
	w.status, w.shared, w.body = status, header, body[:len(body):len(body)]
}

func (w *Response) reset() { *w = Response{} }

// wire is where a reply is put together. It remembers the date, which changes
// less often than replies are sent.
type wire struct {
	bytes.Buffer
	second int64
	date   string
}

var wires = sync.Pool{New: func() any { return new(wire) }}

// Send writes the reply to r, which may be nil, and says if it is the connection's last.
func (w *Response) Send(to io.Writer, r *http.Request, last bool) error {
	out := wires.Get().(*wire)
	defer wires.Put(out)
	out.Reset()
	if now := time.Now(); now.Unix() != out.second {
		out.second, out.date = now.Unix(), now.UTC().Format(http.TimeFormat)
	}

	status := cmp.Or(w.status, http.StatusOK)
	out.WriteString("HTTP/1.1 ")
	out.Write(strconv.AppendInt(out.AvailableBuffer(), int64(status), 10))
	out.WriteByte(' ')
	out.WriteString(http.StatusText(status))
	out.WriteString("\r\n")
	for _, header := range [...]http.Header{w.shared, w.header} {
		if len(header) > 0 {
			_ = header.Write(out) // into memory; it keeps a value from starting a line
		}
	}
	out.WriteString("Date: ")
	out.WriteString(out.date)
	out.WriteString("\r\nContent-Length: ")
	out.Write(strconv.AppendInt(out.AvailableBuffer(), int64(len(w.body)), 10))
	switch {
	case last:
		out.WriteString("\r\nConnection: close")
	case r != nil && r.ProtoMinor == 0:
		out.WriteString("\r\nConnection: keep-alive")
	}
	out.WriteString("\r\n\r\n")
	if r == nil || r.Method != http.MethodHead {
		out.Write(w.body)
	}

	w.reset()
	_, err := to.Write(out.Bytes())
	return err
}
