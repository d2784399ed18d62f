package scenarios

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// servedPod is a lab with one pod, whose role is named after it, and a proxy.
func servedPod(t *testing.T, flags ...string) (*lab.AWS, *lab.Pod, *lab.Proxy) {
	t.Helper()
	l := lab.NewAWS(t, "payments", "reports")
	pod := l.AddPod("payments")
	return l, pod, l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod), Flags: flags})
}

// credentialsRequest asks for the pod's role, with a token of the proxy that runs now.
func credentialsRequest(pod *lab.Pod) traffic.Request {
	return traffic.Request{Path: lab.RolesPath + pod.Name, Headers: []string{pod.TokenHeader()}, Want: "SecretAccessKey"}
}

// inBackground sends requests until the function that it returns is called.
func inBackground(t testing.TB, clients []traffic.Client, rate int) (stop func() traffic.Result) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan traffic.Result, 1)
	go func() { done <- traffic.Run(ctx, clients, rate) }()
	return func() traffic.Result {
		cancel()
		return <-done
	}
}

// keepBusy has a pod ask for credentials and metadata, on kept and on new
// connections, with no retry. The function that it returns stops that, and
// fails the test unless every request was answered.
func keepBusy(t *testing.T, pod *lab.Pod, rate int) (stop func()) {
	t.Helper()
	kept := credentialsRequest(pod)
	single := kept
	single.Close = true
	metadata := traffic.Request{Path: lab.InstanceIDPath, Want: emulator.AWSInstanceID}
	pod.Read(kept.Path, kept.Headers...)
	pod.Read(metadata.Path)
	finish := inBackground(t, slices.Concat(traffic.From(pod, 3, kept), traffic.From(pod, 2, single), traffic.From(pod, 1, metadata)), rate)
	return func() {
		t.Helper()
		result := finish()
		t.Logf("%s had %d requests answered", pod.Name, result.Answered)
		if result.Failed+result.Limited > 0 || result.Answered == 0 {
			t.Errorf("%d requests of %s failed and %d were limited; the first: %v", result.Failed, pod.Name, result.Limited, result.Err)
		}
	}
}

// awaitMetric waits until a metric has at least that value.
func awaitMetric(t *testing.T, proxy *lab.Proxy, least float64, name string, labels ...string) {
	t.Helper()
	lab.Eventually(t, func() error {
		if got := proxy.Metric(name, labels...); got < least {
			return fmt.Errorf("%s%v is %v, want at least %v", name, labels, got, least)
		}
		return nil
	})
}

// expectShutOut fails the test if anything answers the pod at the metadata address.
func expectShutOut(t *testing.T, pod *lab.Pod) {
	t.Helper()
	if reply, err := pod.Try(t.Context(), http.MethodGet, lab.InstanceIDPath); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("%s got %v, %v; want its connection refused", pod.Name, reply, err)
	}
}

// The quiet pod has a process of its own, or it would wait behind the goroutines that send the flood.
func TestChildTimesRequests(t *testing.T) {
	lab.AsChild(t, func(args []string) error {
		result := traffic.RunFor(3*time.Second, traffic.FromHere(1, traffic.Request{Path: args[0], Headers: args[1:]}), 300)
		_, err := fmt.Println(result.Latency(50).Microseconds(), result.Latency(99).Microseconds(), result.Failed+result.Limited)
		return err
	})
}

// BenchmarkAQuietNamespaceBesideAFlood reports one pod's latency while the 80 pods of another namespace send
// as fast as they can.
func BenchmarkAQuietNamespaceBesideAFlood(b *testing.B) {
	l := lab.NewAWS(b, "quiet", "noisy")
	cluster := kubeapi.Attach(b, l.Lab, apiserver.New())
	quiet := cluster.StartPod(runningPod("quiet", "quiet")).Pod
	var noisy []*lab.Pod
	for i := range 80 {
		noisy = append(noisy, cluster.StartPod(runningPod("noisy", fmt.Sprint("pod-", i))).Pod)
	}
	l.SetPolicy(lab.Policy("  - {name: quiet, match: {namespaces: [quiet]}, aws: {role: quiet}}\n",
		"  - {name: noisy, match: {namespaces: [noisy]}, aws: {role: noisy}}\n"))
	metadata := traffic.Request{Path: lab.InstanceIDPath}
	for _, flood := range []struct {
		name        string
		connections int
		request     traffic.Request
	}{
		{"none", 0, metadata},
		{"requests", 5, metadata},
		{"new connections", 5, traffic.Request{Path: lab.InstanceIDPath, Close: true}},
		{"too many connections", 40, metadata},
		{"whoami", 5, traffic.Request{Path: report.WhoAmIPath}},
	} {
		b.Run(flood.name, func(b *testing.B) {
			proxy := l.StartProxy(lab.ProxyConfig{Flags: cluster.Flags})
			defer proxy.Kill()
			var clients []traffic.Client
			for _, pod := range noisy {
				clients = append(clients, traffic.From(pod, flood.connections, flood.request)...)
			}
			request := credentialsRequest(quiet)
			quiet.Read(request.Path, request.Headers...)
			stop := inBackground(b, clients, 0)
			time.Sleep(2 * time.Second) // the flood opens its connections
			began, cpu := time.Now(), lab.CPUTime(b, proxy.PID())
			var p50, p99, failed float64
			for b.Loop() {
				out := quiet.Child("TestChildTimesRequests", request.Path, request.Headers[0]).MustOutput()
				if _, err := fmt.Sscan(out, &p50, &p99, &failed); err != nil {
					b.Fatal(out, err)
				}
			}
			b.ReportMetric(float64(lab.CPUTime(b, proxy.PID())-cpu)/float64(time.Since(began)), "cores")
			b.ReportMetric(p50, "p50-µs")
			b.ReportMetric(p99, "p99-µs")
			b.ReportMetric(failed, "failed")
			b.ReportMetric(float64(proxy.PeakMemory()>>20), "MiB")
			b.ReportMetric(stop().PerSecond(), "flood/s")
		})
	}
}
