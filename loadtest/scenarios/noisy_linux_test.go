package scenarios

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

// boundedMemory is far above the proxy's needs, and below what it would take
// to hold all that these pods send.
const boundedMemory = 80 << 20

// noisyNode has a pod that misbehaves, and one that must not notice.
type noisyNode struct {
	*lab.AWS
	proxy *lab.Proxy
	noisy *lab.Pod
}

func newNoisyNode(t *testing.T, flags ...string) (n noisyNode, expectOthersUnharmed func()) {
	n.AWS = lab.NewAWS(t, "noisy", "quiet")
	n.noisy = n.AddPod("noisy")
	quiet := n.AddPod("quiet")
	n.proxy = n.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(n.noisy, quiet), Flags: flags})
	stop := keepBusy(t, quiet, 10)
	return n, func() {
		t.Helper()
		n.RoleOf(quiet)
		stop()
		if calls := n.STS.Count("quiet"); calls != 1 {
			t.Errorf("the quiet pod's role was fetched %d times", calls)
		}
		if peak := n.proxy.PeakMemory(); peak > boundedMemory {
			t.Errorf("the proxy grew to %d MiB", peak>>20)
		}
		if lines := strings.Count(n.proxy.Log(), "\n"); lines > 50 {
			t.Errorf("the proxy logged %d lines", lines)
		}
	}
}

func (n noisyNode) connect() net.Conn { return n.noisy.Dial(lab.MetadataIPv4 + ":80") }

// replyOn reads one reply from a connection.
func replyOn(conn net.Conn) (lab.Reply, error) {
	_ = conn.SetReadDeadline(time.Now().Add(lab.Patience))
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return lab.Reply{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return lab.Reply{Status: response.StatusCode, Header: response.Header, Body: string(body)}, err
}

func TestAFloodingPodAloneIsLimitedAndCostsOneUpstreamCall(t *testing.T) {
	t.Parallel()
	n, expectOthersUnharmed := newNoisyNode(t, "--pod-rate-limit=100") // which even a slow machine can pass

	stop := inBackground(t, traffic.From(n.noisy, 32, credentialsRequest(n.noisy)), 0)
	awaitMetric(t, n.proxy, 600, "imds_proxy_refusals_total", `reason="limit"`)
	expectOthersUnharmed()

	if flood := stop(); flood.Failed > 0 || flood.Limited == 0 || flood.Answered == 0 {
		t.Errorf("the flood got %+v", flood)
	}
	if calls := n.STS.Count("noisy"); calls != 1 {
		t.Errorf("the flood cost %d calls to STS", calls)
	}
	n.proxy.WaitLog(n.noisy.IPv4.String(), "100 requests a second", "--pod-rate-limit")
}

func TestAPodThatOpensThousandsOfConnectionsAloneIsLimited(t *testing.T) {
	t.Parallel()
	n, expectOthersUnharmed := newNoisyNode(t)
	request := traffic.Request{Path: lab.InstanceIDPath}.Wire()

	var conns []net.Conn
	served := 0
	for range 513 {
		conn := n.connect()
		conns = append(conns, conn)
		_, _ = conn.Write(request)
		switch reply, err := replyOn(conn); {
		case err != nil:
			t.Fatalf("connection %d: %v", len(conns), err)
		case reply.Status == http.StatusOK:
			served++
		case reply.Reason() != "limit" || !strings.Contains(reply.Body, "limit of 512 connections"):
			t.Fatalf("connection %d got %v", len(conns), reply)
		}
	}
	for range 4000 - len(conns) { // the rest say nothing
		// The proxy may reset a connection over the limit so soon that the dial itself fails.
		if conn, err := n.noisy.DialContext(t.Context(), "tcp", lab.MetadataIPv4+":80"); err == nil {
			conns = append(conns, conn)
		} else if !errors.Is(err, syscall.ECONNRESET) {
			t.Fatal(err)
		}
	}

	if served != 512 {
		t.Errorf("%d connections were served, want 512", served)
	}
	expectOthersUnharmed()
	for _, conn := range conns {
		conn.Close()
	}
	awaitRole(t, n.noisy, "noisy")
}

func TestSeveralPodsAtTheirConnectionLimitLeaveRoomForANewOne(t *testing.T) {
	t.Parallel()
	l, quiet, proxy := servedPod(t)
	request := traffic.Request{Path: lab.InstanceIDPath}.Wire()
	for range 9 { // together they ask for more than the node's limit
		hog := l.AddPod("hog")
		for range 512 {
			// After a request, a connection may stay idle for minutes.
			_, _ = hog.Dial(lab.MetadataIPv4 + ":80").Write(request)
		}
	}
	awaitMetric(t, proxy, 2048, "imds_proxy_connections")

	if role := l.RoleOf(quiet); role != quiet.Name {
		t.Errorf("the new pod got %s", role)
	}
	if open := proxy.Metric("imds_proxy_connections"); open > 2048+9*16 {
		t.Errorf("the proxy holds %v connections", open)
	}
}

func TestAPodThatTricklesBytesIsCutOff(t *testing.T) {
	t.Parallel()
	n, expectOthersUnharmed := newNoisyNode(t)
	get := "GET " + lab.InstanceIDPath + " HTTP/1.1\r\nHost: x\r\n"
	habits := map[string]struct{ start, more string }{
		"says nothing":        {"", ""},
		"trickles a header":   {get + "X-Slow: ", "a"},
		"trickles a body":     {"PUT " + lab.TokenPath + " HTTP/1.1\r\nHost: x\r\n" + lab.TokenTTL + "\r\nContent-Length: 9999\r\n\r\n", "a"},
		"trickles its chunks": {get + "Transfer-Encoding: chunked\r\n\r\n", "1\r\na\r\n"},
	}

	const each = 50
	outcomes := make(chan error, each*len(habits))
	for name, habit := range habits {
		for range each {
			conn := n.connect()
			go trickle(conn, habit.start, habit.more)
			go func() {
				_ = conn.SetReadDeadline(time.Now().Add(lab.Patience))
				if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
					outcomes <- fmt.Errorf("a connection that %s is still open", name)
					return
				}
				outcomes <- nil
			}()
		}
	}
	for range cap(outcomes) {
		if err := <-outcomes; err != nil {
			t.Fatal(err)
		}
	}
	expectOthersUnharmed()
}

func trickle(conn net.Conn, start, more string) {
	for _, err := io.WriteString(conn, start); err == nil && more != ""; _, err = io.WriteString(conn, more) {
		time.Sleep(500 * time.Millisecond)
	}
}

func TestAnOversizedRequestIsRefusedWithTheLimitsName(t *testing.T) {
	t.Parallel()
	n, expectOthersUnharmed := newNoisyNode(t)
	for _, c := range []struct {
		path, header string
		status       int
		limit        string
	}{
		{"/latest/" + strings.Repeat("a", 5000), "A: b", http.StatusRequestURITooLong, "URL is over the limit of 4096 bytes"},
		{lab.InstanceIDPath, "A: " + strings.Repeat("b", 20000), http.StatusRequestHeaderFieldsTooLarge, "header is over the limit of 16384 bytes"},
		{lab.InstanceIDPath, "A: " + strings.Repeat("b", 100000), http.StatusRequestHeaderFieldsTooLarge, "header is over the limit of 16384 bytes"},
		{lab.InstanceIDPath, "Content-Length: 1000000000", http.StatusRequestEntityTooLarge, "body is over the limit of 16384 bytes"},
	} {
		conn := n.connect()
		_, _ = conn.Write(traffic.Request{Path: c.path, Headers: []string{c.header}}.Wire())
		if reply, err := replyOn(conn); reply.Status != c.status || !strings.Contains(reply.Body, c.limit) {
			t.Errorf("got %v, %v; want %d and %q", reply, err, c.status, c.limit)
		}
	}
	expectOthersUnharmed()
}
