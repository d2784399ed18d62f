package server

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"
)

const (
	get      = "GET / HTTP/1.1\r\nHost: imds\r\n\r\n"
	answered = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nweb"
	lastOne  = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nweb"
)

func TestTheWireIsHTTP(t *testing.T) {
	f := start(t, 0)
	date := regexp.MustCompile(`Date: \w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT\r\n`)
	for name, tc := range map[string]struct{ sent, want string }{
		"pipelined requests are answered in order": {strings.Repeat(get, 200), strings.Repeat(answered, 200)},
		"HEAD has a length and no body":            {"HEAD / HTTP/1.1\r\n\r\n" + get, strings.TrimSuffix(answered, "web") + answered},
		"Connection: close ends it":                {"GET / HTTP/1.1\r\nConnection: close\r\n\r\n" + get, lastOne},
		"HTTP/1.0 ends it":                         {"GET / HTTP/1.0\n\n" + get, lastOne},
		"HTTP/1.0 may ask to keep it": {
			"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n" + get, strings.Replace(lastOne, "close", "keep-alive", 1) + answered,
		},
		"a body is not taken for a request": {fmt.Sprintf("PUT / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s\r\n", len(get), get), answered},
		"a chunked body reaches the provider": {
			"POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nw\r\n2\r\neb\r\n0\r\n\r\n" + get, answered + answered,
		},
		"a body may have many lines": {"PUT / HTTP/1.1\r\nContent-Length: 8000\r\n\r\n" + strings.Repeat("a\n", 4000) + get, answered + answered},
		"a client that waits is told to continue": {
			"POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 3\r\n\r\nweb", "HTTP/1.1 100 Continue\r\n\r\n" + answered,
		},
		"a cut request gets no reply":         {get + "GET / HTTP/1.1\r\nHo", answered},
		"a cut body gets no reply":            {"PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\nweb", ""},
		"a panic ends only its connection":    {get + "GET /panic HTTP/1.1\r\n\r\n", answered},
		"a header cannot be made to hold two": {"GET /header/a%0d%0aB:c HTTP/1.1\r\n\r\n", strings.Replace(answered, "OK", "OK\r\nEcho: a  B:c", 1)},
	} {
		c := f.dial()
		go func() {
			_, _ = io.WriteString(c, tc.sent)
			_ = c.Conn.(*net.TCPConn).CloseWrite()
		}()
		got, _ := io.ReadAll(c)
		if text := date.ReplaceAllString(string(got), ""); text != tc.want {
			t.Errorf("%s: got %.300q", name, text)
		}
	}
}

func TestAMalformedRequestIsRefusedAndCountedAndEndsItsConnection(t *testing.T) {
	f := start(t, 0)
	for _, sent := range []string{
		"hunter2\r\n\r\n",
		"GET / HTTP/1.1\r\nToken hunter2\r\n\r\n",
		"GET /%zz HTTP/1.1\r\n\r\n",
		"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
		"PUT / HTTP/1.1\r\nContent-Length : 3\r\n\r\n",
		"PUT / HTTP/1.1\r\nContent-Length: 3\r\nContent-Length: 4\r\n\r\n",
		"PUT / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n",
		"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
	} {
		c := f.dial()
		_, _ = io.WriteString(c, sent+get)
		if got := c.read(); got.status != http.StatusBadRequest || got.reason != "bad_request" || !got.closing {
			t.Errorf("%q: %+v", sent, got)
		}
	}
	if logged := fmt.Sprint(f.logs.All()); !strings.Contains(logged, "bad_request") || strings.Contains(logged, "hunter2") {
		t.Errorf("the log: %s", logged)
	}
}

func TestAChunkedBodyIsHeldToTheLimitToo(t *testing.T) {
	c := start(t, 0).dial()
	c.send("POST /", "Transfer-Encoding: chunked")
	fmt.Fprintf(c, "%x\r\n%s\r\n0\r\n\r\n", 4*maxBodyBytes, make([]byte, 4*maxBodyBytes))
	if got := c.read(); got.status != http.StatusRequestEntityTooLarge {
		t.Errorf("%+v", got)
	}
}
