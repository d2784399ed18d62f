package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const noListeners = "with --intercept none the proxy enters no pod"

// podNetwork is nil unless a proxy runs that listens in pods.
func (n *node) podNetwork() *report.PodNetworkStatus {
	if n.Proxy == nil {
		return nil
	}
	return n.Proxy.PodNetwork
}

func allowEntering() []string {
	return []string{
		"# The proxy needs the capabilities SYS_ADMIN and NET_ADMIN, which the chart and the systemd unit give it.",
		"# It also needs the kernel's nft_tproxy. On the node:", "modprobe nft_tproxy",
	}
}

func relocateNamespaces() []string {
	return []string{
		"# On the node, find the folder in which the runtime mounts network namespaces, and set it (--netns-dir without the chart):",
		"findmnt -t nsfs", helmSet(`netnsDir="$DIR"`),
	}
}

// checkPodNetwork says whether the proxy listens in every pod or, with no proxy, whether it could.
func checkPodNetwork(n *node) finding {
	status := n.podNetwork()
	switch {
	case !n.Intercept:
		return found(NotChecked, noListeners)
	case status == nil:
		return n.couldEnterPods()
	case status.Fault == "" && len(status.Unserved) == 0:
		return found(OK, "the proxy listens in %s, and misses no running pod", report.Count(status.Entered, "network namespace"))
	}
	f := found(Failure, "the proxy cannot serve %s", report.Count(len(status.Unserved), "running pod"))
	if status.Fault != "" {
		f = found(Failure, "the proxy can serve no pod").because(status.Fault)
	}
	for _, pod := range status.Unserved {
		f = f.because(fmt.Sprintf("%s: %s", pod.Pod, pod.Reason))
	}
	if status.Fault != "" || podnet.CheckKernel() != nil {
		f = f.fix(allowEntering()...)
	}
	if len(status.Unserved) > 0 || status.Entered == 0 {
		f = f.fix("# If a reason above is a missing namespace or record, the runtime keeps them elsewhere.").fix(relocateNamespaces()...).fix(relocateCNICache()...)
	}
	return f
}

// couldEnterPods tries the kernel in a scratch namespace, and looks for pods' namespaces.
func (n *node) couldEnterPods() finding {
	switch err := podnet.CheckKernel(); {
	case errors.Is(err, fs.ErrPermission):
		return found(NotChecked, "no proxy that enters pods is running, and doctor may not try; run as root with CAP_SYS_ADMIN").because(err.Error())
	case err != nil:
		return found(Failure, "this kernel will not let the proxy listen in pods").because(err.Error()).fix(allowEntering()...)
	}
	folders, mounted, running := strings.Join(n.NetnsDirs, " or "), podnet.Mounted(n.NetnsDirs), n.runningPods()
	switch {
	case len(mounted) > 0:
		return found(OK, "the kernel will do, and the proxy would find %s in %s", report.Count(len(mounted), "network namespace"), folders)
	case len(running) > 0:
		return found(Failure, "the node has %s, but no network namespace is mounted in %s", report.Count(len(running), "running pod"), folders).
			because("the runtime mounts them elsewhere or, like cri-dockerd, is not supported").fix(relocateNamespaces()...)
	}
	return found(NotChecked, "the kernel will do, but no network namespace is mounted in %s, and no pod is known to run", folders)
}
