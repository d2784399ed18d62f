package server

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

const rawGet = "GET / HTTP/1.1\r\nHost: imds\r\n\r\n"

// Where one request ends and the next begins must be what http.Server would say,
// however the bytes arrive.
func FuzzRequestsAreSplitAsNetHTTPSplitsThem(f *testing.F) {
	for _, seed := range []string{
		rawGet + rawGet,
		"POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\nab\r\n" + rawGet,
		"POST /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n1;x\r\na\r\n0\r\nT: v\r\n\r\n" + rawGet,
		"GET http://h/b?c HTTP/1.0\nConnection: keep-alive\nA: b\n c\n\n" + rawGet,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		theirs := splitByNetHTTP(stream)
		for _, from := range []io.Reader{bytes.NewReader(stream), iotest.OneByteReader(bytes.NewReader(stream))} {
			ours := split(from)
			// Either may stop first: we have tighter limits, and need no Host.
			if both := min(len(ours), len(theirs)); !slices.Equal(ours[:both], theirs[:both]) {
				t.Errorf("we read %q, and net/http %q", ours, theirs)
			}
		}
	})
}

func summary(r *http.Request) (string, error) {
	body, err := io.ReadAll(r.Body)
	return fmt.Sprintf("%s %s %d %q", r.Method, r.RequestURI, len(r.Header["A"]), body), err
}

func split(from io.Reader) (requests []string) {
	var in input
	in.open(from, &memory{hold: func(int) *providers.Refusal { return nil }})
	defer in.close()
	for in.awaitRequest() {
		r, err := in.readRequest(io.Discard)
		if err != nil {
			break
		}
		text, _ := summary(r)
		requests = append(requests, text)
	}
	return requests
}

func splitByNetHTTP(stream []byte) (requests []string) {
	conn := &recorded{stream: bytes.NewReader(stream), closed: make(chan struct{})}
	server := http.Server{DisableGeneralOptionsHandler: true, Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		text, err := summary(r)
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		requests = append(requests, text)
	})}
	_ = server.Serve(conn)
	return requests
}

// recorded is a listener, and its one connection.
type recorded struct {
	net.Conn
	stream   io.Reader
	accepted bool
	closed   chan struct{}
}

func (r *recorded) Accept() (net.Conn, error) {
	if r.accepted {
		<-r.closed
		return nil, net.ErrClosed
	}
	r.accepted = true
	return r, nil
}

func (r *recorded) Close() error {
	select {
	case <-r.closed:
	default:
		close(r.closed)
	}
	return nil
}

func (r *recorded) Read(p []byte) (int, error)     { return r.stream.Read(p) }
func (*recorded) Write(p []byte) (int, error)      { return len(p), nil }
func (*recorded) Addr() net.Addr                   { return &net.TCPAddr{} }
func (*recorded) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (*recorded) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (*recorded) SetReadDeadline(time.Time) error  { return nil }
func (*recorded) SetWriteDeadline(time.Time) error { return nil }
