package doctor

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

func relocateCNICache() []string {
	return []string{
		"# On the node, find the directory that holds the runtime's results/, and set it:",
		"find /var/lib /var/run/ /var/snap -maxdepth 7 -type d -path '*cni*' -name results", helmSet(`cniCacheDir="$DIR"`),
	}
}

func checkCNICache(n *node) finding {
	results := filepath.Join(n.CNICacheDir, "results")
	switch {
	case n.StaticCallers:
		return found(NotChecked, staticCallers)
	case n.Proxy != nil && n.Proxy.Callers.CacheFault != "":
		return found(Failure, "the proxy cannot read the CNI cache, so it recognises no pod").because(n.Proxy.Callers.CacheFault).fix(relocateCNICache()...)
	}
	records, err := os.ReadDir(results)
	running := n.runningPods()
	switch {
	case errors.Is(err, fs.ErrPermission):
		return found(NotChecked, "%v; run as root", err)
	case slices.ContainsFunc(records, func(record fs.DirEntry) bool { return n.namesAny(results, record, running) }):
		return found(OK, "%s has records of this node's running pods", results)
	case len(running) == 0 && len(records) > 0:
		return found(OK, "%s holds %d records", results, len(records))
	case len(running) == 0:
		return found(NotChecked, "%s has no records, and no pod is known to run", results)
	case n.podNetwork() != nil && n.Proxy.Ready && len(n.podNetwork().Unserved) == 0:
		return found(NotChecked, "the proxy misses no record, but doctor finds none in %s; run doctor in the proxy's pod", results)
	}
	f := found(Failure, "no running pod has a record in %s, so none can be recognised", results).
		because("the runtime keeps its records elsewhere, or does not pass K8S_POD_UID to its network plugin")
	if err != nil {
		f = f.because(err.Error())
	}
	return f.fix(relocateCNICache()...)
}

// namesAny reports whether a record has the UID of one of the pods.
func (n *node) namesAny(dir string, record fs.DirEntry, pods []clusterPod) bool {
	const largest = 1 << 20
	if info, err := record.Info(); err != nil || len(pods) == 0 || !info.Mode().IsRegular() || info.Size() > largest || n.ctx.Err() != nil {
		return false
	}
	data, _ := os.ReadFile(filepath.Join(dir, record.Name())) // the pod may have gone
	return slices.ContainsFunc(pods, func(pod clusterPod) bool {
		// The runtime knows a static pod by the hash of its manifest.
		return bytes.Contains(data, []byte(`"`+cmp.Or(pod.Metadata.Annotations["kubernetes.io/config.mirror"], pod.Metadata.UID)+`"`))
	})
}
