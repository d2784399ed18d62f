package server

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// scriptedClient is a socket that sends a stream and reads no reply, and its handler.
type scriptedClient struct {
	io.Reader
	limit, replySize int

	held, most, unread, answered int
	refusal                      *providers.Refusal
}

func (c *scriptedClient) Write(p []byte) (int, error) {
	c.unread += len(p)
	return len(p), nil
}

func (c *scriptedClient) Unacknowledged() int       { return c.unread }
func (*scriptedClient) CloseWrite() error           { return nil }
func (*scriptedClient) SetDeadline(time.Time) error { return nil }

func (c *scriptedClient) Hold(bytes int) *providers.Refusal {
	if bytes > c.limit {
		return providers.Refuse(providers.ReasonLimit, http.StatusTooManyRequests, "over the budget")
	}
	c.held, c.most = bytes, max(c.most, bytes)
	return nil
}

// Answer takes the URL apart, as a provider does.
func (c *scriptedClient) Answer(w *Response, r *http.Request, refusal *providers.Refusal) bool {
	if c.refusal = refusal; refusal == nil {
		c.answered++
		runtime.KeepAlive(r.URL.Query())
		runtime.KeepAlive(strings.Split(r.URL.Path, "/"))
		w.Set(http.StatusOK, nil, make([]byte, c.replySize))
	}
	return false
}

// names joins that many different, short names.
func names(count int, suffix string) string {
	var all strings.Builder
	for i := range count {
		all.WriteString(strconv.FormatInt(int64(i), 36) + suffix)
	}
	return all.String()
}

const chunked = "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"

// costly are requests that the parser makes much of.
var costly = map[string]string{
	"names of trailers": chunked + "Trailer: " + names(3900, ",") + "\r\n\r\n1\r\n",
	"trailers":          chunked + "\r\n0\r\n" + names(250, ":\n") + "a:\r\n\r\n",
	"header lines":      "GET / HTTP/1.1\n" + names(900, ":\n"),
	"a long header":     "GET / HTTP/1.1\r\nA: " + strings.Repeat("a", 16000) + "\r\n\r\n",
	"a folded header":   "GET / HTTP/1.1\r\nA: " + strings.Repeat(strings.Repeat("a", 150)+"\r\n ", 100) + "\r\n\r\n",
	"a query":           "GET /?" + names(1300, "&") + " HTTP/1.1\r\n\r\n",
	"a path":            "GET " + strings.Repeat("/", 4000) + " HTTP/1.1\r\n\r\n",
	"a path to escape":  "GET /%41" + strings.Repeat("\xff", 4000) + " HTTP/1.1\r\n\r\n",
	"a malformed line":  "GET / HTTP/1.1\r\n" + strings.Repeat("\xff", 20000) + "\r\n\r\n",
	"a body":            "PUT / HTTP/1.1\r\nContent-Length: 16384\r\n\r\n" + strings.Repeat("a", 16384),
	"small chunks":      chunked + "\r\n" + strings.Repeat("1\r\na\r\n", 5000),
}

// All that is allocated for a request, garbage included, must have been paid for.
func FuzzARequestTakesNoMoreMemoryThanItsBytesPayFor(f *testing.F) {
	f.Add([]byte(rawGet))
	for _, request := range costly {
		f.Add([]byte(request))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		allocated, paid := math.MaxInt, 0
		for range 3 { // the least leaves out pools' first use, and other goroutines
			c := &scriptedClient{Reader: bytes.NewReader(stream), limit: math.MaxInt}
			conn := NewConn(c, c, time.Hour)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			conn.ServeNext()
			runtime.ReadMemStats(&after)
			conn.Release()
			allocated, paid = min(allocated, int(after.TotalAlloc-before.TotalAlloc)), max(c.most-IdleCost-stackCost, requestCost)
		}
		if allocated > paid {
			t.Errorf("%d bytes took %d, and paid for %d", len(stream), allocated, paid)
		}
		if bound := 100<<10 + (entryCost+byteCost)*min(len(stream), maxHeadBytes+2*MaxBodyBytes); paid > bound {
			t.Errorf("%d bytes were charged %d", len(stream), paid)
		}
	})
}

func serve(stream string, limit, replySize int) *scriptedClient {
	c := &scriptedClient{Reader: strings.NewReader(stream), limit: limit, replySize: replySize}
	conn := NewConn(c, c, time.Hour)
	defer conn.Release()
	for conn.ServeNext() {
		conn.Rest()
	}
	return c
}

func TestARequestThatCannotBePaidForIsRefused(t *testing.T) {
	for name, request := range costly {
		if c := serve(request, 64<<10, 0); c.answered != 0 || !strings.Contains(fmt.Sprint(c.refusal), "over the budget") {
			t.Errorf("%s: %d answered, and then %v", name, c.answered, c.refusal)
		}
	}
}

func TestUnreadRepliesArePaidForUntilTheyAreRefused(t *testing.T) {
	const limit = 256 << 10
	c := serve(strings.Repeat(rawGet, 1000), limit, 4000)
	if c.refusal == nil || c.unread > c.held || c.unread < limit/4 {
		t.Errorf("%d bytes are unread and %d paid for; the refusal is %v", c.unread, c.held, c.refusal)
	}
}
