package scenarios

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

// podsMayAdd is the most that all pods together can add to the proxy's memory.
const podsMayAdd = 64 << 20

func chartMemoryLimit(t *testing.T) int {
	t.Helper()
	root, err := lab.ModuleRoot()
	networkMust(t, err)
	text, err := os.ReadFile(filepath.Join(root, "deploy/helm/imds-proxy/values.yaml"))
	networkMust(t, err)
	var values struct{ Resources corev1.ResourceRequirements }
	networkMust(t, yaml.Unmarshal(text, &values))
	return int(values.Resources.Limits.Memory().Value())
}

// shortNames joins that many different names of up to three letters.
func shortNames(count int, suffix string) string {
	var all strings.Builder
	for i := range count {
		all.WriteString(strconv.FormatInt(int64(i), 36) + suffix)
	}
	return all.String()
}

// hoard opens 512 connections from the first pod and 24 from each other, which is
// more than the node takes. It sends the same on all, and reads nothing. It
// returns them, and the most that the kernel held for the proxy meanwhile.
func hoard(t *testing.T, pods []*lab.Pod, sent func(i int) string) (conns []net.Conn, kernel int) {
	t.Helper()
	deaf := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 1)
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, 64<<10) // so that no write waits
		})
	}}
	for i, pod := range pods {
		count := 24
		if i == 0 {
			count = 512
		}
		networkMust(t, pod.Do(func() error {
			for range count {
				if conn, err := deaf.DialContext(context.Background(), "tcp", lab.MetadataIPv4+":80"); err == nil {
					_ = conn.SetWriteDeadline(time.Now().Add(time.Second))
					_, _ = io.WriteString(conn, sent(len(conns))) // the proxy may already have hung up
					conns = append(conns, conn)
				}
			}
			return nil
		}))
		if i%10 == 0 {
			kernel = max(kernel, heldForTheProxy(pods[:i+1]))
		}
	}
	if len(conns) < 2048 { // a dial fails if the proxy is quick to reset it
		t.Fatalf("only %d connections were opened", len(conns))
	}
	if kernel = max(kernel, heldForTheProxy(pods)); kernel == 0 {
		t.Fatal("found none of the proxy's sockets")
	}
	return conns, kernel
}

// heldForTheProxy is the kernel's memory for the proxy's connections. They are in
// the pods' namespaces, and keep the port that the pod dialled.
func heldForTheProxy(pods []*lab.Pod) (bytes int) {
	for _, pod := range pods {
		bytes += pod.SocketMemory(80)
	}
	return bytes
}

func TestWhateverAllPodsSendOrLeaveUnreadTheyAddLittleAndAQuietPodIsServed(t *testing.T) {
	t.Parallel()
	l := lab.NewAzure(t, "quiet")
	quiet := l.AddPod("quiet")
	hogs := make([]*lab.Pod, 111)
	for i := range hogs {
		hogs[i] = l.AddPod("hog")
	}
	l.SetPolicy(lab.IdentityPolicy(quiet))
	l.IMDS.Inject(emulator.Fault{Path: "loadbalancer", Delay: time.Minute})
	get := func(path string, headers ...string) string {
		return string(traffic.Request{Path: path, Headers: append(headers, lab.AzureHeader)}.Wire())
	}
	always := func(text string) func(int) string { return func(int) string { return text } }
	instance, query := get(lab.AzureInstancePath), "?api-version=2021-02-01&"+shortNames(1200, "&")

	for name, sent := range map[string]func(int) string{
		"idle connections":    always(get("/metadata/versions")),
		"names of trailers":   always("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nTrailer: " + shortNames(3900, ",") + "\r\n\r\n1\r\n"),
		"unfinished headers":  always("GET / HTTP/1.1\r\n" + shortNames(120, ": "+strings.Repeat("a", 120)+"\r\n")),
		"unread replies":      always(strings.Repeat(instance, 20)),
		"unread last replies": always(strings.Repeat(instance, 4) + get(lab.AzureInstancePath, "Connection: close")),
		"requests that wait":  always(get("/metadata/loadbalancer"+query) + strings.Repeat("a", 40<<10)),
		"refusals to remember": func(i int) string {
			return get(fmt.Sprintf("/metadata/%d/%s", i, strings.Repeat("\xff", 4000)))
		},
	} {
		if testing.Short() && name != "names of trailers" {
			continue
		}
		proxy := l.StartProxy(lab.ProxyConfig{})
		l.ClientIDOf(quiet)
		before := proxy.PeakMemory()

		conns, kernel := hoard(t, hogs, sent)

		if id := l.ClientIDOf(quiet); id != lab.ClientID("quiet") {
			t.Errorf("%s: the quiet pod got %s", name, id)
		}
		process := proxy.PeakMemory() - before
		t.Logf("%s add %d MiB to the process and %d MiB to the kernel", name, process>>20, kernel>>20)
		if process+kernel > podsMayAdd {
			t.Errorf("%s add over %d MiB", name, podsMayAdd>>20)
		}
		for _, conn := range conns {
			_ = conn.(*net.TCPConn).SetLinger(0)
			_ = conn.Close()
		}
		proxy.Kill()
	}
}

// A reload holds the old policy and the new, and pods may do their worst meanwhile.
func TestTheCostliestPoliciesLeaveRoomForPodsUnderTheChartsLimit(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	pod := k.StartPod(apiserver.Pod{Namespace: "team-1", Name: "api"})
	var large strings.Builder
	for i := 0; large.Len() < 1_000_000; i++ {
		fmt.Fprintf(&large, "  - {name: r%d, match: {namespaces: [team-%[1]d]}, aws: {role: red}}\n", i)
	}
	put := func(policy string) { k.PutConfigMap("kube-system", "policy", map[string]string{"policy.yaml": policy}) }
	put(lab.Policy(large.String()))
	proxy := k.StartProxy(lab.ProxyConfig{Flags: append(k.Flags, "--policy-configmap=kube-system/policy")})

	put("version: 1\nrules:\n- [" + strings.Repeat("a:,", 300_000) + "a]")
	awaitMetric(t, proxy, 1, "imds_proxy_policy_reloads_total", `result="failure"`)
	put(lab.Policy(strings.Replace(large.String(), "[team-1]}, aws: {role: red}", "[team-1]}, aws: {role: blue}", 1)))
	awaitRole(t, pod.Pod, "blue")

	peak := proxy.PeakMemory()
	t.Logf("the proxy grew to %d MiB", peak>>20)
	if limit := chartMemoryLimit(t); peak+podsMayAdd > limit {
		t.Errorf("that leaves no room for pods under the chart's limit of %d MiB", limit>>20)
	}
}

func TestPodsThatReadLargeRepliesGetThemInsideTheBudget(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	body := strings.Repeat("a", 1<<20)
	l.ServeMetadata(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }))
	var pods []*lab.Pod
	var rules []string
	for i := range 12 {
		pods = append(pods, l.AddPod(fmt.Sprint("reader-", i)))
		rules = append(rules, pods[i].Rule("relayPaths: [/large]"))
	}
	proxy := l.StartProxy(lab.ProxyConfig{Policy: lab.Policy(rules...), Flags: []string{"--provider=none", "--upstream=http://" + lab.MetadataIPv4}})
	before := proxy.PeakMemory()

	// Each pod keeps its connections, and has a reply on its way on one of them at a time.
	var conns [12][6]net.Conn
	for round := range 12 {
		turn := round % len(conns[0])
		for i, pod := range pods {
			if conns[i][turn] == nil {
				conns[i][turn] = pod.Dial(lab.MetadataIPv4 + ":80")
			}
			_, _ = conns[i][turn].Write(traffic.Request{Path: "/large"}.Wire())
		}
		for i := range pods {
			if reply, err := replyOn(conns[i][turn]); reply.Body != body {
				t.Fatalf("in round %d, pod %d got %d %.200q, %v", round, i, reply.Status, reply.Body, err)
			}
		}
	}
	added := proxy.PeakMemory() - before
	t.Logf("the replies add %d MiB", added>>20)
	if added > podsMayAdd {
		t.Errorf("that is over %d MiB", podsMayAdd>>20)
	}
}
