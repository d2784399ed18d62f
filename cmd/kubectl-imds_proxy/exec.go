package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// proxyPath is the path of the program in the proxy's image.
const proxyPath = "/imds-proxy"

// errUnreadable keeps the plugin from misreading the answer of another version.
var errUnreadable = errors.New("its answer cannot be read; use a plugin of the proxy's version")

// An answer is what one node's proxy said.
type answer[T any] struct {
	node  *node
	value *T
}

// askProxies calls ask for every proxy, and returns the answers in the nodes' order.
func askProxies[T any](ctx context.Context, f *fleet, ask func(proxy *inventory.Pod) (*T, error)) ([]answer[T], coverage, error) {
	values, errs := make([]*T, len(f.nodes)), make([]error, len(f.nodes))
	f.inParallel(ctx, "asked", len(f.nodes), func(i int) {
		if proxy := f.nodes[i].proxy; proxy != nil {
			values[i], errs[i] = ask(proxy)
		}
	})
	if err := context.Cause(ctx); err != nil {
		return nil, coverage{}, err
	}
	var answers []answer[T]
	var silent, without groups[string]
	for i, n := range f.nodes {
		switch {
		case n.proxy == nil:
			why := cmp.Or(n.unsupported(), "no proxy's pod is on it, so nothing keeps its pods from the node's identity")
			without.add(why, n, why)
		case errs[i] != nil:
			silent.add(generalize(n, errs[i].Error()), n, errs[i].Error())
		default:
			answers = append(answers, answer[T]{n, values[i]})
		}
	}
	return answers, coverage{Nodes: len(f.nodes), Answered: len(answers), Silent: silent.largestFirst(), WithoutProxy: without.largestFirst()}, nil
}

// inParallel calls visit for each of a number of nodes, at most --parallel at a time.
// It starts no more calls once ctx has ended. The verb is for the line of progress.
func (f *fleet) inParallel(ctx context.Context, verb string, nodes int, visit func(i int)) {
	var workers errgroup.Group
	workers.SetLimit(f.parallel)
	var done atomic.Int64
	for i := range nodes {
		workers.Go(func() error {
			if ctx.Err() == nil {
				visit(i)
				f.progress.Show(fmt.Sprintf("%s %d of %s", verb, done.Add(1), report.Count(nodes, "node")))
			}
			return nil
		})
	}
	_ = workers.Wait() // no worker fails
}

// runInProxy runs a command in a proxy's pod, and decodes its JSON. The chart's admission
// policy for readers allows exactly these command lines, so their words must not change.
func runInProxy[T any](ctx context.Context, f *fleet, proxy *inventory.Pod, command string, operands ...string) (*T, error) {
	if phase := proxy.Status.Phase; phase != "Running" {
		return nil, fmt.Errorf("its proxy's pod is %s", phase)
	}
	words := []string{proxyPath, command, "--output=json"}
	if len(operands) > 0 {
		words = append(append(words, "--"), operands...)
	}
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	done := make(chan error, 1)
	// client-go's executors ignore the context while they wait for the connection to be upgraded.
	go func() {
		done <- f.exec(ctx, proxy, words, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr})
	}()
	var err error
	select {
	case err = <-done:
	case <-ctx.Done():
	}
	// The socket's deadline can pass just before the context notices its own.
	if deadline, _ := ctx.Deadline(); ctx.Err() != nil || err != nil && time.Until(deadline) <= 0 {
		return nil, fmt.Errorf("no answer within %s", f.timeout)
	}
	_, exited := errors.AsType[exec.CodeExitError](err)
	if err != nil && !exited {
		return nil, errors.New(oneLine(err.Error()))
	}
	// The output counts even if the command failed, because doctor exits 1 after it reports a problem.
	value := new(T)
	switch malformed := json.Unmarshal(stdout.Bytes(), value); {
	case malformed == nil:
		return value, nil
	case exited:
		return nil, errors.New(oneLine(cmp.Or(strings.TrimPrefix(stderr.String(), "imds-proxy: "), err.Error())))
	default:
		return nil, fmt.Errorf("%w (%w)", errUnreadable, malformed)
	}
}

// exec tries WebSocket and then SPDY, as kubectl does.
func (f *fleet) exec(ctx context.Context, pod *inventory.Pod, words []string, streams remotecommand.StreamOptions) error {
	target := f.core.RESTClient().Post().Namespace(pod.Namespace()).Resource("pods").Name(pod.Metadata.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{Container: inventory.ProxyContainer, Command: words, Stdout: true, Stderr: true}, scheme.ParameterCodec).URL()
	websocket, err := remotecommand.NewWebSocketExecutor(f.config, http.MethodGet, target.String())
	if err != nil {
		return err
	}
	spdy, err := remotecommand.NewSPDYExecutor(f.config, http.MethodPost, target)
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

// oneLine makes text from a node short and safe to print.
func oneLine(text string) string {
	return report.EscapeLine(report.Truncate(strings.Join(strings.Fields(text), " "), 500))
}
