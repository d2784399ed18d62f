package scenarios

import (
	"io"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
)

func doctorCluster(t *testing.T) (*lab.AWS, *kubeapi.Cluster) {
	l := lab.NewAWS(t, "victim")
	return l, kubeapi.Attach(t, l.Lab, apiserver.New())
}

func doctorAssignCIDR(k *kubeapi.Cluster, cidr string) {
	k.Put("nodes", &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: apiserver.NodeName}, Spec: corev1.NodeSpec{PodCIDRs: []string{cidr}}})
}

func TestWithFlannelOutsideThePodCIDRPodsAreServedAndDoctorNamesTheMismatchAndTheClusterIP(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	doctorAssignCIDR(k, "10.2.0.0/16")
	flannel := func(network string) {
		l.WriteFile("cni/flannel/0123abcd", `{"name":"cbr0","type":"bridge","ipam":{"type":"host-local",`+
			`"ranges":[[{"subnet":"10.2.0.0/16"}]],"routes":[{"dst":"`+network+`"},{"dst":"0.0.0.0/0"}]}}`)
	}
	flannel("10.244.0.0/16")
	pod := k.StartPod(apiserver.Pod{Namespace: "victim", Name: "victim"}, lab.Bridged())
	// The proxy is given the API server's own address; the ClusterIP leads nowhere.
	l.StartProxy(lab.ProxyConfig{Policy: networkVictimPolicy, Flags: k.Flags})
	const clusterIP = "KUBERNETES_PORT_443_TCP_ADDR=10.96.0.1"

	networkExpectRole(t, l, pod.Pod, "")
	reports.Doctor(t, l.Lab, clusterIP).
		Expect("pod-cidr", "warning", "CIDR mismatch", "the node's pod CIDR is 10.2.0.0/16, but flannel's network is 10.244.0.0/16").
		Expect("cluster-ip", "warning", "10.96.0.1:443, is unreachable", "the proxy does not use it").
		Expect("api-server", "ok").
		Expect("cni-cache", "ok").
		Expect("pod-request", "ok", "victim/victim")

	flannel("10.0.0.0/8")
	l.Cloud.AddAddress("lo", "10.96.0.1/32")
	l.Cloud.Listen("10.96.0.1:443")
	reports.Doctor(t, l.Lab, clusterIP).Expect("pod-cidr", "ok").Expect("cluster-ip", "ok")
}

func TestDoctorFailsWhenTheAPIServerIsBehindAnUnreachableClusterIP(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t)
	kubeconfig := l.WriteFile("kubeconfig", apiserver.Kubeconfig("10.96.0.1", "443", ""))
	reports.Doctor(t, l.Lab, "--kubeconfig", kubeconfig, "KUBERNETES_PORT_443_TCP_ADDR=10.96.0.1").
		Expect("api-server", "failure", "10.96.0.1", "apiServer.host").
		Expect("cluster-ip", "failure", "is unreachable", "apiServer.host")
}

func TestDoctorComparesKubeProxysCIDRWithTheNodes(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	doctorAssignCIDR(k, "192.168.3.0/24")
	l.Node.Serve("127.0.0.1:10249", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"kubeproxy.config.k8s.io":{"DetectLocal":{"ClusterCIDRs":["10.244.0.0/16","fd00::/48"]}}}`)
	}))
	reports.Doctor(t, l.Lab, k.Flags...).Expect("pod-cidr", "warning", "192.168.3.0/24, but kube-proxy's clusterCIDR is 10.244.0.0/16")
}

func TestDoctorNamesAMissingPermissionAndABrokenWatch(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	l.StartProxy(lab.ProxyConfig{Flags: k.Flags})
	k.Fail("pods", http.StatusForbidden)
	reports.Doctor(t, l.Lab).Expect("api-server", "failure", "does not let this user list pods")
	k.GoDown()
	lab.Eventually(t, func() error {
		return reports.Doctor(t, l.Lab).Is("api-server", "failure", "the proxy's watch has failed since")
	})
}

func TestDoctorNamesHostNetworkPodsThatNameAnIdentity(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	k.PutPod(apiserver.Pod{Name: "plain", HostNetwork: true})
	k.PutPod(apiserver.Pod{Namespace: "victim", Name: "with-a-token-file", HostNetwork: true, Env: []string{"AWS_WEB_IDENTITY_TOKEN_FILE"}})
	agent := k.PutPod(apiserver.Pod{
		Namespace: "victim", Name: "agent", HostNetwork: true,
		Annotations: map[string]string{"iam.amazonaws.com/role": "victim\n\x1b[2J"},
	})
	reports.Doctor(t, l.Lab, k.Flags...).Expect("host-network", "warning", `victim/agent names "victim\n\x1b[2J"`)

	l.StartProxy(lab.ProxyConfig{Policy: networkVictimPolicy, Flags: k.Flags})
	reports.Doctor(t, l.Lab).Expect("host-network", "warning", "victim/agent is given", "role/victim")

	k.DeletePod(agent)
	lab.Eventually(t, func() error { return reports.Doctor(t, l.Lab).Is("host-network", "ok") })
}
