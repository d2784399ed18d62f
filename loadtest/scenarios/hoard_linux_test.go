package scenarios

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

// A short header line costs the reader many times its length.
func TestAPodThatHoldsManyUnfinishedHeadersCannotExhaustMemory(t *testing.T) {
	t.Parallel()
	n, expectOthersUnharmed := newNoisyNode(t)
	request := []byte("GET " + lab.InstanceIDPath + " HTTP/1.1\r\nHost: x\r\n")
	for i := 0; len(request) < 31<<10; i++ {
		request = fmt.Appendf(request, "%s:\n", strconv.FormatInt(int64(i), 36))
		if i%100 == 0 {
			request = append(request, " \n"...) // continues the line before, and does not end the header
		}
	}

	var conns []net.Conn
	for range 512 {
		conn := n.connect()
		conns = append(conns, conn)
		_, _ = conn.Write(request) // the proxy may already have hung up
	}
	for _, conn := range conns {
		_, _ = io.WriteString(conn, "\r\n")
		if reply, _ := replyOn(conn); reply.Status == http.StatusOK {
			t.Fatal("an oversized request was answered")
		}
	}
	expectOthersUnharmed()
}

// Unread replies wait in the kernel, at the expense of the proxy's memory limit.
func TestAPodThatNeverReadsItsRepliesIsCutOff(t *testing.T) {
	t.Parallel()
	l := lab.NewAzure(t)
	pod := l.AddPod("deaf")
	proxy := l.StartProxy(unlimited())
	conn := pod.Dial(lab.MetadataIPv4 + ":80")
	request := traffic.Request{Path: lab.AzureInstancePath}.Wire()

	_ = conn.SetWriteDeadline(time.Now().Add(lab.Patience))
	var err error
	for err == nil {
		_, err = conn.Write(request)
	}

	if errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the connection is still open")
	}
	if queued := int(proxy.Metric("imds_proxy_requests_total")) * len(pod.Read(lab.AzureInstancePath)); queued > 512<<10 {
		t.Errorf("one connection made the kernel hold %d KiB of replies", queued>>10)
	}
}

// startNamespace starts the pods of one namespace.
func startNamespace(k *kubeLab, namespace string, count int) (pods []*lab.Pod) {
	for i := range count {
		pods = append(pods, k.StartPod(runningPod(namespace, fmt.Sprint("pod-", i))).Pod)
	}
	return pods
}

// Each hoarding pod holds less than the quiet pod does.
func TestANamespaceThatHoardsConnectionsTakesNoneFromAnother(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	hogs, quiet := startNamespace(k, "blue", 80), startNamespace(k, "red", 1)[0]
	k.start()
	request := traffic.Request{Path: lab.InstanceIDPath}.Wire()
	quiet.Read(lab.InstanceIDPath)
	var held []net.Conn
	useQuietConnections := func(further int) {
		for range further {
			held = append(held, quiet.Dial(lab.MetadataIPv4+":80"))
		}
		for i, conn := range held {
			_, _ = conn.Write(request)
			if reply, err := replyOn(conn); reply.Status != http.StatusOK {
				t.Fatalf("connection %d of the quiet pod got %v, %v", i, reply, err)
			}
		}
	}

	useQuietConnections(60)
	for _, hog := range hogs {
		for range 40 {
			// The proxy may reset a connection so soon that the dial itself fails.
			if conn, err := hog.DialContext(t.Context(), "tcp", lab.MetadataIPv4+":80"); err == nil {
				t.Cleanup(func() { _ = conn.Close() })
				_, _ = conn.Write(request)
			}
		}
	}
	awaitMetric(t, k.proxy, 1, "imds_proxy_refusals_total", `reason="limit"`)
	useQuietConnections(60)
}
