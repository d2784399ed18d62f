package server

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"slices"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Where one request ends and the next begins must be what http.Server would say,
// however the bytes arrive.
func FuzzRequestsAreSplitAsNetHTTPSplitsThem(f *testing.F) {
	for _, seed := range []string{
		get + get,
		"POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\nab\r\n" + get,
		"POST /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n1;x\r\na\r\n0\r\nT: v\r\n\r\n" + get,
		"GET http://h/b?c HTTP/1.0\nConnection: keep-alive\nA: b\n c\n\n" + get,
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
	for in := (&scriptedClient{Reader: from, limit: math.MaxInt}).open(); in.await(); {
		r, err := in.read()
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

func TestAConnectionEndsWhenItsRequestOrItsSilenceLastsTooLong(t *testing.T) {
	type piece struct {
		after time.Duration
		text  string
	}
	for name, tc := range map[string]struct {
		sent []piece
		want time.Duration
	}{
		"no request comes":           {nil, requestTimeout},
		"the first request trickles": {[]piece{{4 * time.Second, "GET"}, {4 * time.Second, " /"}}, requestTimeout},
		"it stays idle":              {[]piece{{time.Second, get}}, time.Second + idleTimeout},
		"empty lines keep coming":    {[]piece{{0, get}, {time.Minute, "\r\n"}}, idleTimeout},
		"a second request trickles":  {[]piece{{0, get}, {time.Minute, "GET"}, {9 * time.Second, " /"}}, time.Minute + requestTimeout},
		"a second body trickles": {
			[]piece{{0, get}, {time.Minute, "PUT / HTTP/1.1\r\nContent-Length: 3\r\n\r\n"}, {9 * time.Second, "a"}}, time.Minute + requestTimeout,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ours, theirs := net.Pipe()
				go func() {
					for _, p := range tc.sent {
						time.Sleep(p.after)
						_, _ = io.WriteString(theirs, p.text)
					}
				}()
				var in requestReader
				began := time.Now()
				in.open(ours, &memoryUse{reserve: func(int) *providers.Refusal { return nil }}, requestTimeout)
				for in.await() {
					if _, err := in.read(); err != nil {
						break
					}
				}
				if took := time.Since(began); took != tc.want {
					t.Errorf("it ended after %v, want %v", took, tc.want)
				}
			})
		})
	}
}
