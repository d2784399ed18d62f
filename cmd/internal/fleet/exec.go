package fleet

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// program is where the image has the proxy.
const program = "/imds-proxy"

// run returns the JSON that a command prints in a node's proxy. The chart's
// admission policy for readers lists the exact words, so they must not change.
func run[T any](ctx context.Context, f *Fleet, n *node, command string, operands ...string) (*T, error) {
	if phase := n.proxy.Status.Phase; phase != "Running" {
		return nil, fmt.Errorf("its proxy's pod is %s", phase)
	}
	words := []string{program, command, "--output=json"}
	if len(operands) > 0 {
		words = append(append(words, "--"), operands...)
	}
	ctx, cancel := context.WithTimeout(ctx, f.cfg.Timeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	done := make(chan error, 1)
	// The executors do not heed the context while they wait for a connection's upgrade.
	go func() {
		done <- f.exec(ctx, n.proxy, words, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr})
	}()
	var err error
	select {
	case err = <-done:
	case <-ctx.Done():
	}
	if deadline, _ := ctx.Deadline(); ctx.Err() != nil || err != nil && time.Until(deadline) <= 0 {
		return nil, fmt.Errorf("no answer within %s", f.cfg.Timeout)
	}
	_, exited := errors.AsType[exec.CodeExitError](err)
	if err != nil && !exited {
		return nil, errors.New(oneLine(err.Error()))
	}
	// A doctor that finds a fault reports it, and also fails.
	answer := new(T)
	switch malformed := json.Unmarshal(stdout.Bytes(), answer); {
	case malformed == nil:
		return answer, nil
	case strings.Contains(stderr.String(), "unknown command"):
		return nil, fmt.Errorf("%w %s", errTooOld, command)
	case exited:
		return nil, errors.New(oneLine(cmp.Or(strings.TrimPrefix(stderr.String(), "imds-proxy: "), err.Error())))
	default:
		return nil, fmt.Errorf("reading its answer: %w", malformed)
	}
}

var errTooOld = errors.New("its release of imds-proxy has no command")

// exec speaks WebSocket, or else SPDY, as kubectl does.
func (f *Fleet) exec(ctx context.Context, pod *inventory.Pod, words []string, streams remotecommand.StreamOptions) error {
	target := f.core.RESTClient().Post().Namespace(pod.Namespace()).Resource("pods").Name(pod.Metadata.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{Container: inventory.ProxyContainer, Command: words, Stdout: true, Stderr: true}, scheme.ParameterCodec).URL()
	websocket, err := remotecommand.NewWebSocketExecutor(f.cfg.REST, http.MethodGet, target.String())
	if err != nil {
		return err
	}
	spdy, err := remotecommand.NewSPDYExecutor(f.cfg.REST, http.MethodPost, target)
	if err != nil {
		return err
	}
	executor, err := remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}

func oneLine(text string) string {
	return report.EscapeLine(report.Truncate(strings.Join(strings.Fields(text), " "), 500))
}
