package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	m.Run()
}

// cluster is the stand-in API server, with the kubelets' part of exec.
type cluster struct {
	*apiserver.Server
	t          *testing.T
	mux        *http.ServeMux
	kubeconfig string
	// exec is what a command does in a node's proxy.
	exec func(node string, words []string) reply

	mu         sync.Mutex
	open, peak int
}

type reply struct {
	stdout any
	stderr string
	exit   int
	// mute never upgrades the connection, and stuck says nothing after that.
	mute, stuck bool
}

var chartLabels = map[string]string{"app.kubernetes.io/name": "imds-proxy"}

func newCluster(t *testing.T, args ...string) *cluster {
	c := &cluster{Server: apiserver.New(), t: t, mux: http.NewServeMux(), kubeconfig: filepath.Join(t.TempDir(), "kubeconfig")}
	c.Delete("nodes", "", apiserver.NodeName)
	c.install("kube-system", "imds-proxy", args...)
	c.mux.Handle("/", c.Server)
	c.mux.HandleFunc("/api/v1/namespaces/{namespace}/pods/{pod}/exec", c.serveExec)
	server := httptest.NewServer(c.mux)
	t.Cleanup(server.Close)
	host, port, _ := net.SplitHostPort(server.Listener.Addr().String())
	if err := os.WriteFile(c.kubeconfig, []byte(apiserver.Kubeconfig(host, port, "")), 0o600); err != nil {
		t.Fatal(err)
	}
	return c
}

func proxySpec(node string, args ...string) corev1.PodSpec {
	return corev1.PodSpec{NodeName: node, HostNetwork: true, Containers: []corev1.Container{{Name: "imds-proxy", Image: "example/imds-proxy:2", Args: args}}}
}

func (c *cluster) install(namespace, name string, args ...string) {
	c.Put("daemonsets", &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: chartLabels},
		Spec:       appsv1.DaemonSetSpec{Template: corev1.PodTemplateSpec{Spec: proxySpec("", args...)}},
	})
}

func (c *cluster) addNode(name string, labels map[string]string) {
	c.Put("nodes", &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	})
}

// addProxy names the pod PREFIX.NODE.
func (c *cluster) addProxy(namespace, prefix, node string, phase corev1.PodPhase) {
	c.Put("pods", &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: namespace, Name: prefix + "." + node, Labels: chartLabels,
			OwnerReferences: []metav1.OwnerReference{{Kind: "DaemonSet", Name: "imds-proxy", Controller: new(true)}},
		},
		Spec: proxySpec(node), Status: corev1.PodStatus{Phase: phase, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}},
	})
}

func (c *cluster) addServedNode(name string, labels map[string]string) {
	c.addNode(name, labels)
	c.addProxy("kube-system", "proxy", name, corev1.PodRunning)
}

func (c *cluster) count(change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open += change
	c.peak = max(c.peak, c.open)
}

func (c *cluster) serveExec(w http.ResponseWriter, r *http.Request) {
	node, isProxy := strings.CutPrefix(r.PathValue("pod"), "proxy.")
	if !isProxy {
		c.t.Errorf("exec in %s", r.URL.Path)
		return
	}
	c.count(1)
	answer := c.exec(node, r.URL.Query()["command"])
	c.count(-1)
	if answer.mute {
		select {
		case <-c.t.Context().Done():
		case <-r.Context().Done():
		}
		return
	}
	conn := wsstream.NewConn(map[string]wsstream.ChannelProtocolConfig{"v5.channel.k8s.io": {
		Binary: true, Channels: []wsstream.ChannelType{wsstream.IgnoreChannel, wsstream.WriteChannel, wsstream.WriteChannel, wsstream.WriteChannel},
	}})
	_, streams, err := conn.Open(w, r)
	if err != nil {
		return
	}
	defer conn.Close()
	if answer.stuck {
		<-c.t.Context().Done()
		return
	}
	if answer.stdout != nil {
		_ = json.NewEncoder(streams[1]).Encode(answer.stdout)
	}
	_, _ = io.WriteString(streams[2], answer.stderr)
	status := metav1.Status{Status: metav1.StatusSuccess}
	if answer.exit != 0 {
		status = metav1.Status{Status: metav1.StatusFailure, Reason: "NonZeroExitCode", Details: &metav1.StatusDetails{
			Causes: []metav1.StatusCause{{Type: "ExitCode", Message: fmt.Sprint(answer.exit)}},
		}}
	}
	_ = json.NewEncoder(streams[3]).Encode(status)
}

type outcome struct {
	stdout, stderr string
	err            error
}

func (c *cluster) run(args ...string) outcome { return c.runUntil(c.t.Context(), args...) }

func (c *cluster) runUntil(ctx context.Context, args ...string) outcome {
	var stdout, stderr bytes.Buffer
	cmd := newCommand()
	cmd.SetArgs(append([]string{args[0], "--kubeconfig=" + c.kubeconfig}, args[1:]...))
	cmd.SetOut(&stdout)
	cmd.SetErr(&stderr)
	err := cmd.ExecuteContext(ctx)
	return outcome{stdout.String(), stderr.String(), err}
}

// want checks the error, which may be empty for none, and parts of the output, whatever its spacing.
func (o outcome) want(t *testing.T, failure string, parts ...string) outcome {
	t.Helper()
	if (o.err == nil) != (failure == "") || !strings.Contains(fmt.Sprint(o.err), failure) {
		t.Errorf("got the error %v, want %q", o.err, failure)
	}
	for _, part := range parts {
		if !strings.Contains(strings.Join(strings.Fields(o.stdout), " "), part) {
			t.Errorf("the output lacks %q:\n%s", part, o.stdout)
		}
	}
	return o
}

func decode[T any](t *testing.T, o outcome) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(o.stdout), &value); err != nil {
		t.Fatalf("%v, after %v:\n%s", err, o.err, o.stdout)
	}
	return value
}
