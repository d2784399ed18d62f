package doctor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const noListeners = "with --intercept none the proxy enters no pod"

var (
	fixEntering = []string{
		"# The proxy needs the capabilities SYS_ADMIN and NET_ADMIN, which the chart and the systemd unit give it.",
		"# It also needs the kernel's nft_tproxy. On the node:", "modprobe nft_tproxy",
	}
	fixNetnsDir = []string{
		"# On the node, find the folder in which the runtime mounts network namespaces, and set it (--netns-dir without the chart):",
		"findmnt -t nsfs", helmSet(`netnsDir="$DIR"`),
	}
	fixCNICacheDir = []string{
		"# On the node, find the directory that holds the runtime's results/, and set it:",
		"find /var/lib /var/run/ /var/snap -maxdepth 7 -type d -path '*cni*' -name results", helmSet(`cniCacheDir="$DIR"`),
	}
)

// checkPodNetwork says whether the proxy listens in every pod or, with no proxy, whether it could.
func checkPodNetwork(n *node) finding {
	status := n.podNetwork()
	switch {
	case !n.Intercept:
		return notChecked(noListeners)
	case status == nil:
		return n.couldEnterPods()
	case status.Fault == "" && len(status.Unserved) == 0:
		return passed("the proxy listens in %s, and misses no running pod", report.Count(status.Entered, "network namespace"))
	}
	f := failure("the proxy cannot serve %s", report.Count(len(status.Unserved), "running pod"))
	if status.Fault != "" {
		f = failure("the proxy can serve no pod").WithEvidence(status.Fault)
	}
	for _, pod := range status.Unserved {
		f = f.WithEvidence(fmt.Sprintf("%s: %s", pod.Pod, pod.Reason))
	}
	if status.Fault != "" || podnet.CheckKernel() != nil {
		f = f.WithFix(fixEntering...)
	}
	if len(status.Unserved) > 0 || status.Entered == 0 {
		f = f.WithFix("# If a reason above is a missing namespace or record, the runtime keeps them elsewhere.").WithFix(fixNetnsDir...).WithFix(fixCNICacheDir...)
	}
	return f
}

// couldEnterPods checks that a scratch namespace can be entered, and that pods' namespaces can be
// found.
func (n *node) couldEnterPods() finding {
	switch err := podnet.CheckKernel(); {
	case errors.Is(err, fs.ErrPermission):
		return notChecked("no proxy that enters pods is running, and doctor may not try; run as root with CAP_SYS_ADMIN").WithEvidence(err.Error())
	case err != nil:
		return failure("this kernel will not let the proxy listen in pods").WithEvidence(err.Error()).WithFix(fixEntering...)
	}
	folders, mounted, running := strings.Join(n.NetnsDirs, " or "), podnet.Mounted(n.NetnsDirs), n.runningPods()
	switch {
	case len(mounted) > 0:
		return passed("the kernel will do, and the proxy would find %s in %s", report.Count(len(mounted), "network namespace"), folders)
	case len(running) > 0:
		return failure("the node has %s, but no network namespace is mounted in %s", report.Count(len(running), "running pod"), folders).
			WithEvidence("the runtime mounts them elsewhere or, like cri-dockerd, is not supported").WithFix(fixNetnsDir...)
	}
	return notChecked("the kernel will do, but no network namespace is mounted in %s, and no pod is known to run", folders)
}

// podNetwork returns nil unless a running proxy listens in pods.
func (n *node) podNetwork() *report.PodNetworkStatus {
	if n.Proxy == nil {
		return nil
	}
	return n.Proxy.PodNetwork
}

// checkPodRequest has the proxy send a request to the metadata address from inside a
// few pods. One pod is not enough, since a pod may keep that address for itself.
func checkPodRequest(n *node) finding {
	const sample = 3
	switch {
	case !n.Intercept:
		return notChecked(noListeners)
	case n.podNetwork() == nil || n.Explain == nil:
		return notChecked("no proxy that enters pods is running")
	}
	// A pod has an address once its network exists. A sandboxed pod's own requests
	// do not take the path that is tried here.
	pods := slices.DeleteFunc(slices.Clone(n.Proxy.Pods), func(pod report.PodStatus) bool {
		return pod.HostNetwork || !pod.Addr.IsValid() || looksSandboxed(pod.RuntimeClass)
	})
	findings := inParallel(pods[:min(len(pods), sample)], n.requestFrom)
	slices.SortStableFunc(findings, report.WorstFirst)
	if len(findings) == 0 {
		return notChecked("the proxy knows no running pod to ask from")
	}
	worst, best := findings[0], findings[len(findings)-1]
	if worst.Result != report.Failure {
		return best
	}
	for _, other := range findings[1:] {
		worst = worst.WithEvidence(other.Summary)
	}
	if best.Result == report.OK {
		worst.Result = report.Warning
	}
	return worst
}

func (n *node) requestFrom(pod report.PodStatus) finding {
	switch explanation, err := n.Explain(n.ctx, pod.String()); {
	case err != nil:
		return notChecked("the proxy cannot ask from %s: %v", pod, err)
	case explanation.Reach == nil: // the pod has gone, or the check pod-network reports it
		return notChecked("the proxy has not entered %s", pod)
	case !explanation.Reach.Reached:
		return failure("a request from inside %s does not reach the proxy", pod).WithEvidence(explanation.Reach.Detail).WithFix(
			"# Look in the pod for a firewall, a tunnel or an address of its own that takes the request. To ask again:",
			"imds-proxy explain "+providers.ShellQuote(pod.String()))
	}
	return passed("a request from inside %s reaches the proxy", pod)
}

func checkCNICache(n *node) finding {
	results := filepath.Join(n.CNICacheDir, "results")
	switch {
	case n.StaticCallers:
		return notChecked(staticCallers)
	case n.Proxy != nil && n.Proxy.Callers.CacheFault != "":
		return failure("the proxy cannot read the CNI cache, so it recognises no pod").WithEvidence(n.Proxy.Callers.CacheFault).WithFix(fixCNICacheDir...)
	}
	records, err := os.ReadDir(results)
	running := n.runningPods()
	switch {
	case errors.Is(err, fs.ErrPermission):
		return notChecked("%v; run as root", err)
	case slices.ContainsFunc(records, func(record fs.DirEntry) bool { return n.recordNamesAny(results, record, running) }):
		return passed("%s has records of this node's running pods", results)
	case len(running) == 0 && len(records) > 0:
		return passed("%s holds %d records", results, len(records))
	case len(running) == 0:
		return notChecked("%s has no records, and no pod is known to run", results)
	case n.podNetwork() != nil && n.Proxy.Ready && len(n.podNetwork().Unserved) == 0:
		return notChecked("the proxy misses no record, but doctor finds none in %s; run doctor in the proxy's pod", results)
	}
	f := failure("no running pod has a record in %s, so none can be recognised", results).
		WithEvidence("the runtime keeps its records elsewhere, or does not pass K8S_POD_UID to its network plugin")
	if err != nil {
		f = f.WithEvidence(err.Error())
	}
	return f.WithFix(fixCNICacheDir...)
}

// recordNamesAny reports whether a record has the UID of one of the pods.
func (n *node) recordNamesAny(dir string, record fs.DirEntry, pods []clusterPod) bool {
	const largest = 1 << 20
	if info, err := record.Info(); err != nil || len(pods) == 0 || !info.Mode().IsRegular() || info.Size() > largest || n.ctx.Err() != nil {
		return false
	}
	data, _ := os.ReadFile(filepath.Join(dir, record.Name())) // the pod may have gone
	return slices.ContainsFunc(pods, func(pod clusterPod) bool {
		// The runtime knows a static pod by the hash of its manifest.
		return bytes.Contains(data, []byte(`"`+cmp.Or(pod.Metadata.Annotations[mirrorPod], pod.Metadata.UID)+`"`))
	})
}
