//go:build e2e

package migration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
)

const (
	oldAnswer  = "the old tool"
	toMetadata = "-d " + lab.MetadataIPv4 + "/32 -p tcp --dport 80"
)

// standIn puts an old tool's listener and NAT rules on the node, until the test ends.
func standIn(t *testing.T, c *node.Cluster, listen, iptables string, rules ...string) {
	c.Node.Serve(listen, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, oldAnswer) }))
	for _, rule := range rules {
		nat := func(rule string) { c.Command(iptables, strings.Fields("-t nat "+rule)...).MustOutput() }
		nat(rule)
		t.Cleanup(func() { nat(strings.NewReplacer("-A ", "-D ", "-I ", "-D ", "-N ", "-X ").Replace(rule)) })
	}
}

// takeOver installs the proxy, calls installed, and removes it again. All the
// while the pod asks for its credentials, never retrying. The only failure allowed is
// the reset of a connection that was open to the old tool as the proxy entered the pod.
func takeOver(t *testing.T, c *node.Cluster, values string, pod *node.Pod, request []string, installed func()) {
	var byOld, byProxy, failed atomic.Int64
	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for _, every := range []time.Duration{5 * time.Millisecond, 7 * time.Millisecond} {
		clients.Go(func() {
			mayBeReset := true
			for pace := time.Tick(every); ctx.Err() == nil; <-pace {
				reply, err := pod.Try(t.Context(), http.MethodGet, request[0], request[1:]...)
				switch {
				case mayBeReset && errors.Is(err, syscall.ECONNRESET):
					mayBeReset = false
				case err != nil || reply.Status != http.StatusOK:
					if failed.Add(1) <= 3 {
						t.Errorf("a request failed after %d answers of the old tool and %d of the proxy: %v %v", byOld.Load(), byProxy.Load(), reply, err)
					}
				case reply.Body == oldAnswer:
					byOld.Add(1)
				default:
					mayBeReset = false
					byProxy.Add(1)
				}
			}
		})
	}
	awaitAnswers := func(who string, count *atomic.Int64) {
		want := count.Load() + 20
		c.Eventually(func() error {
			if count.Load() < want {
				return fmt.Errorf("%s does not answer", who)
			}
			return nil
		})
	}

	awaitAnswers("the old tool", &byOld)
	c.Install(values)
	awaitAnswers("the proxy", &byProxy)
	before := byOld.Load()
	installed()
	if late := byOld.Load() - before; late > 0 {
		t.Errorf("the old tool answered %d requests after the takeover", late)
	}
	kept := pod.Client()
	answerOnKeptConnection(t, kept)
	c.Uninstall()
	if got := answerOnKeptConnection(t, kept); got != oldAnswer {
		t.Errorf("a client that kept its connection got %q", got)
	}
	awaitAnswers("the old tool", &byOld)
	t.Logf("the old tool answered %d requests and the proxy %d; %d failed", byOld.Load(), byProxy.Load(), failed.Load())
}

// answerOnKeptConnection hangs if the connection was cut without being closed.
func answerOnKeptConnection(t *testing.T, client *http.Client) string {
	t.Helper()
	response, err := client.Get("http://" + lab.MetadataIPv4 + "/")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return string(body)
}
