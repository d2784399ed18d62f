package doctor

import (
	"fmt"
	"slices"
	"strings"
)

// looksSandboxed goes by the names that gVisor's and Kata's classes usually have.
// A class can have any name, and many, such as nvidia, are ordinary runtimes.
func looksSandboxed(class string) bool {
	return slices.ContainsFunc([]string{"gvisor", "runsc", "kata"}, func(name string) bool { return strings.Contains(class, name) })
}

func checkRuntimeClass(n *node) finding {
	var evidence []string
	result := OK
	add := func(pod, class string) {
		if class != "" {
			evidence = append(evidence, fmt.Sprintf("%s has the RuntimeClass %s", pod, class))
		}
		if looksSandboxed(class) {
			result = Warning
		}
	}
	switch _, err := n.cluster(); {
	case n.StaticCallers:
		return found(NotChecked, staticCallers)
	case n.podNetwork() != nil && n.Proxy.Ready:
		for _, pod := range n.Proxy.Pods {
			if !pod.HostNetwork {
				add(pod.String(), pod.RuntimeClass)
			}
		}
	case err != nil || n.NodeName == "":
		return found(NotChecked, "neither a proxy nor the API server lists the node's pods")
	default:
		for _, pod := range n.runningPods() {
			add(pod.Metadata.Namespace+"/"+pod.Metadata.Name, pod.Spec.RuntimeClassName)
		}
	}
	if len(evidence) == 0 {
		return found(OK, "no pod has a RuntimeClass")
	}
	return found(result, "gVisor and Kata pods have their own network stack and get nothing; other classes, such as nvidia, are served").
		because(evidence...).fix("# Give a gVisor or Kata pod that needs an identity the sidecar: see docs/sidecar.md.")
}
