package server

import (
	"bytes"
	"errors"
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

// scriptedClient is a socket that sends a stream, and the budget of its connection.
type scriptedClient struct {
	io.Reader
	limit, most int
}

func (*scriptedClient) Write(p []byte) (int, error)     { return len(p), nil }
func (*scriptedClient) SetDeadline(time.Time) error     { return nil }
func (*scriptedClient) SetReadDeadline(time.Time) error { return nil }

func (c *scriptedClient) reserve(total int) *providers.Refusal {
	if total > c.limit {
		return overBudget
	}
	c.most = max(c.most, total)
	return nil
}

func (c *scriptedClient) open() *requestReader {
	in := new(requestReader)
	in.open(c, &memoryUse{reserve: c.reserve}, time.Hour)
	return in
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
	f.Add([]byte(get))
	for _, request := range costly {
		f.Add([]byte(request))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		allocated, paid := math.MaxInt, 0
		for range 3 { // the least leaves out pools' first use, and other goroutines
			c := &scriptedClient{Reader: bytes.NewReader(stream), limit: math.MaxInt}
			in := c.open()
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			if in.await() {
				if r, err := in.read(); err == nil { // a provider takes the URL apart
					runtime.KeepAlive(r.URL.Query())
					runtime.KeepAlive(strings.Split(r.URL.Path, "/"))
				}
			}
			runtime.ReadMemStats(&after)
			in.close()
			allocated, paid = min(allocated, int(after.TotalAlloc-before.TotalAlloc)), max(c.most-idleCost-stackCost, requestCost)
		}
		if allocated > paid {
			t.Errorf("%d bytes took %d, and paid for %d", len(stream), allocated, paid)
		}
		if bound := 100<<10 + (entryCost+byteCost)*min(len(stream), maxHeadBytes+2*maxBodyBytes); paid > bound {
			t.Errorf("%d bytes were charged %d", len(stream), paid)
		}
	})
}

func TestARequestThatCannotBePaidForIsRefused(t *testing.T) {
	for name, request := range costly {
		in := (&scriptedClient{Reader: strings.NewReader(request), limit: 64 << 10}).open()
		in.await()
		if _, err := in.read(); !errors.Is(err, overBudget) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// unreadBytes is a socket whose client reads nothing.
type unreadBytes int

func (u unreadBytes) unacknowledged() int { return int(u) }

func TestUnreadRepliesArePaidForUntilTheyAreRefused(t *testing.T) {
	const limit, size = 256 << 10, 4000
	c := &scriptedClient{limit: limit}
	memory, unread := memoryUse{reserve: c.reserve}, unreadBytes(0)
	for ; unread < 2*limit && memory.addReply(size, unread) == nil; unread += size {
		memory.endRequest()
	}
	if int(unread) > c.most || unread < limit/4 {
		t.Errorf("%d bytes are unread and %d paid for", unread, c.most)
	}
}

func TestOnceTheBudgetIsSpentTheCallerThatHoldsMostPays(t *testing.T) {
	table := newPeerTable(0)
	peers := map[string]*pod{"middling": {addr: "m"}, "hog": {addr: "h"}, "quiet": {addr: "q"}}
	open := func(caller string, bytes int) (*conn, []*conn, bool) {
		c := &conn{peer: peers[caller]}
		table.add(c)
		evicted, ok := table.reserve(c, bytes)
		return c, evicted, ok
	}
	open("middling", memoryBudget*4/10)
	open("hog", memoryBudget*2/10)
	largest, _, _ := open("hog", memoryBudget*4/10)

	if _, evicted, ok := open("hog", 1000); ok || len(evicted) > 0 {
		t.Errorf("the hog got more (%v), or cost others %d connections", ok, len(evicted))
	}
	_, evicted, ok := open("quiet", 1000)
	if !ok || len(evicted) != 1 || evicted[0] != largest {
		t.Errorf("the quiet caller got room (%v) from %v", ok, evicted)
	}
	if _, ok := table.reserve(largest, 1); ok {
		t.Error("an evicted connection was charged again")
	}

	for _, c := range table.allConns() {
		table.drop(c)
	}
	for _, a := range table.all() {
		if a.reserved != 0 || table.node.reserved != 0 {
			t.Errorf("with no connection, %v holds %d and the node %d", a.peer, a.reserved, table.node.reserved)
		}
	}
}

func TestALargeReplyArrivesWholeAndIsNeitherCopiedNorPaidForOnceRead(t *testing.T) {
	f := start(t, 0)
	c := f.dial()
	if got := c.get("/large"); got.body != string(largeBody) {
		t.Fatalf("got %d bytes with status %d", len(got.body), got.status)
	}
	for range 4 { // the buffer that sent it is among the first
		if out := replyBuffers.Get().(*bytes.Buffer); out.Cap() > 4*maxCopiedBody {
			t.Errorf("the pool keeps a buffer of %d bytes", out.Cap())
		}
	}

	budget := &scriptedClient{limit: math.MaxInt}
	memory := memoryUse{reserve: budget.reserve}
	_ = memory.addReply(len(largeBody), unreadBytes(0))
	sending := budget.most
	budget.most = 0
	if memory.endRequest(); sending < 2*len(largeBody) || budget.most > 128<<10 {
		t.Errorf("it cost %d bytes while it was sent, and %d afterwards", sending, budget.most)
	}
}

func TestAReplyWithoutRoomIsFreedWhileItsRefusalWaits(t *testing.T) {
	f := start(t, 0)
	held := openConns(f.peers, f.pod, 1)[0]
	defer f.peers.drop(held)
	f.peers.reserve(held, tenantBudget-1<<20)
	for held.state.refusals.Reserve().Delay() < time.Second {
		continue
	}

	c := f.dial()
	c.send("GET /uncached")
	for freed := false; !freed; runtime.GC() {
		select {
		case <-f.slow:
			freed = true
		case <-time.After(time.Millisecond):
		}
	}
	if f.logs.Len() > 0 {
		t.Error("the reply was held until the refusal was sent")
	}
	if got := c.read(); got.status != http.StatusTooManyRequests {
		t.Errorf("got status %d", got.status)
	}
}
