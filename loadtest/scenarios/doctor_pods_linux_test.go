package scenarios

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
)

func TestDoctorAsksFromInsidePodsAndNamesOneThatKeepsTheAddress(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	l.StartProxy(lab.ProxyConfig{Flags: k.Flags})
	k.PutPod(apiserver.Pod{Name: "host", HostNetwork: true})
	k.PutPod(apiserver.Pod{Name: "pending"})
	reports.Doctor(t, l.Lab).Expect("pod-request", "not checked", "no running pod").Expect("pod-network", "ok", "0 network namespaces")

	own := k.StartPod(apiserver.Pod{Name: "emulator"})
	own.AddAddress("lo", lab.MetadataIPv4+"/32")
	own.Serve(lab.MetadataIPv4+":80", http.NotFoundHandler())
	lab.Eventually(t, func() error {
		return reports.Doctor(t, l.Lab).Is("pod-request", "failure", "default/emulator", "another server", "imds-proxy explain default/emulator")
	})

	k.StartPod(apiserver.Pod{Name: "web"})
	lab.Eventually(t, func() error {
		return reports.Doctor(t, l.Lab).Is("pod-request", "warning", "from inside default/web reaches the proxy", "default/emulator")
	})

	own.Delete()
	lab.Eventually(t, func() error { return reports.Doctor(t, l.Lab).Is("pod-request", "ok", "default/web") })
}

func TestDoctorNamesEachPodThatIsNotServed(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	l.StartProxy(lab.ProxyConfig{Flags: k.Flags})
	k.StartPod(apiserver.Pod{Name: "served", Phase: "Running"})
	late := k.StartPod(apiserver.Pod{Name: "unmounted", Phase: "Running"}, lab.Unmounted())
	unrecorded := k.PutPod(apiserver.Pod{Name: "unrecorded", Phase: "Running"})
	lab.Eventually(t, func() error {
		return reports.Doctor(t, l.Lab).Is("pod-network", "failure", "2 running pods", "default/unmounted: ", "default/unrecorded: ", "netnsDir", "cniCacheDir")
	})

	late.Mount()
	k.DeletePod(unrecorded)
	lab.Eventually(t, func() error { return reports.Doctor(t, l.Lab).Is("pod-network", "ok", "2 network namespaces") })
}

func TestDoctorNamesTheCapabilityThatTheProxyLacks(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t)
	networkMust(t, lab.WithCapabilities(func() error { l.LaunchProxy(lab.ProxyConfig{}); return nil }, unix.CAP_NET_ADMIN))
	lab.Eventually(t, func() error {
		return reports.Doctor(t, l.Lab).Is("pod-network", "failure", "can serve no pod", "SYS_ADMIN", "modprobe nft_tproxy")
	})
}

func TestDoctorSaysWhetherANodeWithNoProxyWillDo(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	reports.Doctor(t, l.Lab, k.Flags...).Expect("pod-network", "not checked", "the kernel will do").Expect("cni-cache", "not checked", "no records")

	pod := k.StartPod(apiserver.Pod{Name: "web", Phase: "Running"})
	reports.Doctor(t, l.Lab, k.Flags...).
		Expect("pod-network", "ok", "the kernel will do", "1 network namespace in "+l.NetnsDir).
		Expect("cni-cache", "ok", "running pods").
		Expect("pod-request", "not checked")
	if pod.CheckEntered() == nil {
		t.Error("doctor entered the pod")
	}

	// All that is left is the record of a pod that has gone.
	pod.Unmount()
	k.DeletePod(pod.Object)
	k.PutPod(apiserver.Pod{Name: "elsewhere", Phase: "Running"})
	reports.Doctor(t, l.Lab, k.Flags...).
		Expect("pod-network", "failure", "1 running pod", l.NetnsDir, "netnsDir").
		Expect("cni-cache", "failure", "no running pod has a record", k.Results(), "cniCacheDir")

	networkMust(t, os.RemoveAll(k.Results()))
	l.LaunchProxy(lab.ProxyConfig{Flags: k.Flags})
	lab.Eventually(t, func() error {
		return reports.Doctor(t, l.Lab).Is("pod-network", "failure", "can serve no pod", "netnsDir")
	})
	reports.Doctor(t, l.Lab).Expect("cni-cache", "failure", "no such file", "cniCacheDir").Expect("proxy", "failure", "not ready")
}

func TestDoctorPointsSandboxedPodsToTheSidecarAndNeverFailsForARuntimeClass(t *testing.T) {
	t.Parallel()
	l, k := doctorCluster(t)
	k.StartPod(apiserver.Pod{Name: "gpu", Phase: "Running", RuntimeClass: "nvidia"})
	reports.Doctor(t, l.Lab, k.Flags...).Expect("runtime-class", "ok", "default/gpu has the RuntimeClass nvidia", "gVisor and Kata")

	k.StartPod(apiserver.Pod{Name: "boxed", Phase: "Running", RuntimeClass: "kata-qemu"})
	l.StartProxy(lab.ProxyConfig{Flags: k.Flags})
	d := reports.Doctor(t, l.Lab).Expect("runtime-class", "warning", "default/boxed has the RuntimeClass kata-qemu", "sidecar")
	if asked := d.Finding("pod-request").Summary; d.Failed || !strings.Contains(asked, "default/gpu") {
		t.Errorf("doctor says %+v", d.Checks)
	}

	// The proxy still knows its pods when doctor cannot ask the API server.
	reports.Doctor(t, l.Lab, "--kubeconfig", l.WriteFile("empty-kubeconfig", "")).Expect("runtime-class", "warning", "default/boxed")
}
