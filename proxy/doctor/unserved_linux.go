package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func checkRuntimeClass(n *node) finding {
	if err := n.whyPodsUnknown(); err != nil {
		return notChecked("%v", err)
	}
	var evidence []string
	result := report.OK
	for _, pod := range n.runningPods() {
		if class := pod.Spec.RuntimeClassName; class != "" {
			evidence = append(evidence, fmt.Sprintf("%s has the RuntimeClass %s", pod, class))
		}
		if looksSandboxed(pod.Spec.RuntimeClassName) {
			result = report.Warning
		}
	}
	if len(evidence) == 0 {
		return passed("no pod has a RuntimeClass")
	}
	return found(result, "gVisor and Kata pods have their own network stack and get nothing; other classes, such as nvidia, are served").
		WithEvidence(evidence...).WithFix("# Give a gVisor or Kata pod that needs an identity the sidecar: see docs/sidecar.md.")
}

// looksSandboxed goes by the names that gVisor's and Kata's classes usually have.
// A class can have any name, and many, such as nvidia, are ordinary runtimes.
func looksSandboxed(class string) bool {
	return slices.ContainsFunc([]string{"gvisor", "runsc", "kata"}, func(name string) bool { return strings.Contains(class, name) })
}

func checkHostNetwork(n *node) finding {
	var named []string
	switch err := n.whyPodsUnknown(); {
	case n.Proxy != nil && n.Proxy.Ready && !n.StaticCallers:
		for _, pod := range n.Proxy.Pods {
			identities := slices.DeleteFunc(pod.Identities(), func(name string) bool { return name == string(providers.ViaNode) })
			if cloud := pod.MainCloud(); pod.HostNetwork && len(identities) > 0 && !cloud.HasTokenFile {
				named = append(named, fmt.Sprintf("%s/%s is given %s by %s", pod.Namespace, pod.Pod, strings.Join(identities, ", "), cloud.Source))
			}
		}
	case err != nil:
		return notChecked("%v", err)
	default:
		c, _ := n.cluster()
		for _, pod := range c.pods {
			identity := cmp.Or(pod.Metadata.Annotations["iam.amazonaws.com/role"], pod.Metadata.Labels["aadpodidbinding"])
			if finished := pod.Status.Phase == "Succeeded" || pod.Status.Phase == "Failed"; pod.Spec.HostNetwork && identity != "" && !finished {
				named = append(named, fmt.Sprintf("%s names %.200q", pod, identity))
			}
		}
	}
	if len(named) == 0 {
		return passed("no hostNetwork pod names an identity")
	}
	return warning("hostNetwork pods are not served: these get the node's identity, not their own").WithEvidence(named...).
		WithFix("# Turn hostNetwork off, or have the pod exchange its own token (IRSA or Azure Workload Identity, with their webhook).")
}
