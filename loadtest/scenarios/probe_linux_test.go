package scenarios

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/providers"
)

// wantProbe runs the probe in a pod, and compares its outcome and its checks' results.
func wantProbe(t *testing.T, pod *lab.Pod, want string, flags ...string) {
	t.Helper()
	output := pod.Command("imds-proxy", append([]string{"probe", "-o", "json"}, flags...)...).Unprivileged().MustOutput()
	var report struct {
		Outcome string
		Checks  []struct{ Check, Result string }
	}
	if err := json.Unmarshal([]byte(output), &report); err != nil {
		t.Fatal(err)
	}
	got := report.Outcome
	for _, c := range report.Checks {
		got += fmt.Sprintf(", %s %s", c.Check, c.Result)
	}
	if got != want || strings.Contains(output, "SecretAccessKey") || strings.Contains(output, "access_token") {
		t.Errorf("%s: got %q, want %q:\n%s", pod.Name, got, want, output)
	}
}

func TestTheProbeTellsTheProxyFromTheRealService(t *testing.T) {
	t.Parallel()
	networkNeedsIPv6(t)
	l := lab.NewAWS(t, "payments")
	payments, node, denied, missing, plain := l.AddPod("payments"), l.AddPod("node", lab.DualStack()), l.AddPod("denied"), l.AddPod("missing"), l.AddPod("plain")
	wantProbe(t, payments, "bypass, metadata failure, other-addresses ok")
	for _, request := range l.IMDS.Calls() {
		if request.Path != "/imds-proxy/whoami" {
			t.Errorf("the real service was asked for %s", request.Path)
		}
	}

	policy := lab.Policy(payments.Rule("aws: {role: payments}", "allowPaths: [unlisted]"), node.Rule("aws: {via: node}"),
		denied.Rule("deny: true"), missing.Rule("aws: {role: missing}"))
	proxy := l.StartProxy(lab.ProxyConfig{Policy: policy})
	const served = "served, metadata ok, other-addresses ok, aws "
	wantProbe(t, payments, served+"ok")
	wantProbe(t, missing, served+"failure")
	wantProbe(t, plain, served+"not checked")
	wantProbe(t, node, served+"not checked")
	wantProbe(t, denied, "refused, metadata ok, other-addresses ok")
	wantProbe(t, l.AddPod("outsider", lab.Unmounted()), "hanging, metadata failure, other-addresses ok", "--timeout=200ms")
	proxy.Stop()
	wantProbe(t, payments, "refused, metadata failure, other-addresses ok")
}

func TestTheProbeFindsAHangAndAnOpenWireServer(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.ServeMetadata(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	pod := l.AddPod("pod")
	wantProbe(t, pod, "hanging, metadata failure, other-addresses ok", "--timeout=200ms")
	l.Cloud.AddAddress("lo", "168.63.129.16/32")
	l.Cloud.Serve("168.63.129.16:32526", networkEchoPeer)
	wantProbe(t, pod, "bypass, metadata failure, other-addresses failure", "--timeout=3s")
}

func TestTheProbeChecksWhomTheProxyTakesThePodFor(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	object := k.PutPod(apiserver.Pod{Namespace: "red", Name: "api"})
	pod := k.StartSandbox(object).Pod
	k.start()
	wantProbe(t, pod, "served, metadata ok, other-addresses ok, aws ok", "--pod-uid="+object.UID)
	wantProbe(t, pod, "mistaken, metadata failure, other-addresses ok", "--pod-uid=another")
}

func TestTheProbeTriesEveryFederatedCloudAndGooglesName(t *testing.T) {
	t.Parallel()
	l, api := lab.New(t), apiserver.New()
	f := l.Federate(api.Cluster(), providers.AWS, providers.Azure, providers.GCP)
	cluster := kubeapi.Attach(t, l, api)
	pod := cluster.StartPod(apiserver.Pod{Namespace: "shop", Name: "api", ServiceAccount: "api"}).Pod
	neighbour := cluster.StartPod(apiserver.Pod{Namespace: "blog", Name: "web"}).Pod
	l.StartProxy(lab.ProxyConfig{Flags: slices.Concat(cluster.Flags, f.Flags, []string{"--provider=none"}), Policy: lab.Policy(f.Rule("shop", "api"))})
	// The lab has no DNS.
	const want = "served, metadata ok, other-addresses ok, aws %[1]s, azure %[1]s, gcp %[1]s, dns warning"
	wantProbe(t, pod, fmt.Sprintf(want, "ok"), "--federate=aws,azure,gcp")
	wantProbe(t, neighbour, fmt.Sprintf(want, "not checked"), "--federate=aws,azure,gcp")
}
