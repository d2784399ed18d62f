package traffic

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// serverOf returns a client whose nth request gets reply(n).
func serverOf(reply func(n int) string) []Client {
	n := 0
	return []Client{{Request: Request{Path: "/", Want: "right"}, Dial: func() (Conn, error) {
		near, far := net.Pipe()
		go func() {
			defer far.Close()
			for requests := bufio.NewReader(far); ; {
				if _, err := http.ReadRequest(requests); err != nil {
					return
				}
				n++
				text := reply(n)
				if _, err := io.WriteString(far, text); err != nil || !strings.HasSuffix(text, ".") {
					return
				}
			}
		}()
		return near, nil
	}}}
}

func replyOf(status int, body string) string {
	return fmt.Sprintf("HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s.", status, len(body)+1, body)
}

func TestAStallCountsForEveryRequestThatFellDueDuringIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		result := RunFor(10*time.Second, serverOf(func(n int) string {
			if n == 100 {
				time.Sleep(time.Second)
			}
			return replyOf(200, "right")
		}), 100)
		// A tenth of the requests waited, for times spread evenly up to a second.
		if p50, p95 := result.Latency(50), result.Latency(95); p50 > time.Millisecond || p95 < 450*time.Millisecond || p95 > 550*time.Millisecond {
			t.Errorf("p50 is %v and p95 is %v, want 0 and 500ms", p50, p95)
		}
		if result.Answered < 1000 {
			t.Errorf("%d requests were answered, want 1000", result.Answered)
		}
	})
}

func TestEveryKindOfBadReplyIsCountedAndNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replies := []string{
			replyOf(200, "right"), replyOf(429, "slow down"), replyOf(200, "wrong"), replyOf(503, "right"),
			"", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nright", "nonsense\r\n", "HTTP/1.1 200 OK\r\n\r\nright",
		}
		result := RunFor(7500*time.Millisecond, serverOf(func(n int) string { return replies[n-1] }), 1)
		if result.Answered != 1 || result.Limited != 1 || result.Failed != 6 || !strings.Contains(fmt.Sprint(result.Err), "wrong.") {
			t.Errorf("got %+v", result)
		}
	})
}

func FuzzReadReply(f *testing.F) {
	f.Add(replyOf(200, "right"))
	f.Add("HTTP/1.1 2\nContent-Length: -5\n\n")
	f.Fuzz(func(t *testing.T, reply string) {
		s := session{reader: bufio.NewReader(strings.NewReader(reply))}
		if _, _, err := s.readReply(); err == nil && !strings.Contains(reply, string(s.body)) {
			t.Errorf("read the body %q", s.body)
		}
	})
}

func TestEachRequestHasTheNextPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clients, sent := serverOf(func(int) string { return replyOf(200, "right") }), new(strings.Builder)
		dial, path := clients[0].Dial, "/"
		clients[0].Dial = func() (Conn, error) {
			conn, err := dial()
			return tapped{conn, sent}, err
		}
		clients[0].NextPath = func() string {
			path += "a"
			return path
		}
		RunFor(1500*time.Millisecond, clients, 1)
		if want := string(Request{Path: "/a"}.Wire()) + string(Request{Path: "/aa"}.Wire()); sent.String() != want {
			t.Errorf("sent %q, want %q", sent, want)
		}
	})
}

// tapped copies what is sent on a connection.
type tapped struct {
	Conn
	sent io.Writer
}

func (c tapped) Write(p []byte) (int, error) { return io.MultiWriter(c.sent, c.Conn).Write(p) }
