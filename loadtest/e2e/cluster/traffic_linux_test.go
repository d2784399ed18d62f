//go:build e2e

package cluster

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
)

// traffic asks for a pod's credentials again and again, with one session token,
// from clients that never retry.
type traffic struct {
	served, failed atomic.Int64
	firstFailure   atomic.Pointer[error]
	pace           time.Duration
	stop           func()
}

// startTraffic keeps its clients together under the limit of requests for one pod.
func startTraffic(t *testing.T, pod *node.Pod, role string) *traffic {
	return startClients(t, pod, role, 3, 4*time.Millisecond)
}

func startClients(t *testing.T, pod *node.Pod, role string, count int, pace time.Duration) *traffic {
	ctx, cancel := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	load := &traffic{pace: pace, stop: func() { cancel(); clients.Wait() }}
	t.Cleanup(load.stop)
	request := fmt.Sprintf("GET %s%s HTTP/1.1\r\nHost: %s\r\n%s\r\n", lab.RolesPath, role, lab.MetadataIPv4, pod.TokenHeader())
	for i := range count {
		connection := []string{"keep-alive", "keep-alive", "close"}[i%3]
		clients.Go(func() {
			for ctx.Err() == nil {
				if err := load.useConnection(ctx, pod, request+"Connection: "+connection+"\r\n\r\n"); err != nil {
					load.failed.Add(1)
					load.firstFailure.CompareAndSwap(nil, &err)
				}
				time.Sleep(pace)
			}
		})
	}
	return load
}

// useConnection sends requests until the server announces the connection's end.
func (load *traffic) useConnection(ctx context.Context, pod *node.Pod, request string) error {
	patient, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	conn, err := pod.DialContext(patient, "tcp", net.JoinHostPort(lab.MetadataIPv4, "80"))
	if err != nil {
		return err
	}
	defer conn.Close()
	for replies := bufio.NewReader(conn); ctx.Err() == nil; time.Sleep(load.pace) {
		_ = conn.SetDeadline(time.Now().Add(lab.Patience))
		if _, err := io.WriteString(conn, request); err != nil {
			return err
		}
		response, err := http.ReadResponse(replies, nil)
		if err != nil {
			return err
		}
		body, err := io.ReadAll(response.Body)
		response.Body.Close()
		if err != nil {
			return err
		}
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", response.Status, body)
		}
		load.served.Add(1)
		if response.Close {
			break
		}
	}
	return nil
}

// flows succeeds once more requests have been served than when it was made.
func (load *traffic) flows() func() error {
	before := load.served.Load()
	return func() error {
		if load.served.Load() < before+10 {
			return fmt.Errorf("requests are not served; %d have failed", load.failed.Load())
		}
		return nil
	}
}

func (load *traffic) wantNoFailure(t *testing.T) {
	t.Helper()
	load.stop()
	t.Logf("%d requests were served", load.served.Load())
	if failed := load.failed.Load(); failed > 0 {
		t.Errorf("%d requests failed, the first with: %v", failed, *load.firstFailure.Load())
	}
}
