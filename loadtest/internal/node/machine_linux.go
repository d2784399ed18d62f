package node

import (
	_ "embed"
	"fmt"
	"path/filepath"
	"syscall"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

//go:embed machine.sh
var machineScript string

const containerdConfig = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = %q
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_hugetlb_controller = true
  cni = {bin_dir = %q, conf_dir = %q}
`

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/kubelet/volume-plugins
cgroupDriver: cgroupfs
cgroupRoot: /%s
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
maxPods: 250
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
`

// startMachine starts containerd, and kubelet once the API server is ready.
func (c *Cluster) startMachine() {
	c.t.Helper()
	plugins := c.writePlugins(c.path("tools/runtime/usr/lib/cni"))
	c.lab.WriteFile("containerd.toml", fmt.Sprintf(containerdConfig, PodImage, plugins, c.path("cni")))
	cgroup := NewCgroup(c.t)
	c.lab.WriteFile("kubelet.yaml", fmt.Sprintf(kubeletConfig, cgroup))
	cmd := c.lab.Node.Command("sh", "-c", machineScript, "machine", c.lab.Dir, Name, lab.NodeIPv4, cgroup)
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNS | syscall.CLONE_NEWPID
	c.machine = c.startDaemon("machine", cmd)
}

// HostPath is where a test finds a file of the node, such as /var/lib/cni.
func (c *Cluster) HostPath(path string) string {
	return filepath.Join(fmt.Sprintf("/proc/%d/root", c.machine.cmd.Process.Pid), path)
}

// KubeProxy says how kube-proxy runs.
type KubeProxy struct {
	// Mode is nftables unless set.
	Mode      string
	Args, Env []string
}

// StartKubeProxy starts kube-proxy, in place of the one that is running.
func (c *Cluster) StartKubeProxy(config KubeProxy) *Daemon {
	c.t.Helper()
	if c.kubeProxy != nil {
		c.kubeProxy.Stop()
	}
	if config.Mode == "" {
		config.Mode = "nftables"
	}
	cmd := c.lab.Node.Command("kube-proxy", append([]string{
		"--kubeconfig=" + c.Kubeconfig, "--hostname-override=" + Name, "--proxy-mode=" + config.Mode,
		// The size of the connection table is the whole kernel's.
		"--conntrack-max-per-core=0", "--oom-score-adj=0",
	}, config.Args...)...)
	cmd.Env = append(cmd.Env, config.Env...)
	c.kubeProxy = c.startDaemon("kube-proxy", cmd)
	return c.kubeProxy
}
