package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

func checkHostNetwork(n *node) finding {
	if n.StaticCallers {
		return found(NotChecked, staticCallers)
	}
	c, err := n.cluster()
	var named []string
	switch {
	case n.Proxy != nil && n.Proxy.Ready:
		for _, pod := range n.Proxy.Pods {
			identities := slices.DeleteFunc(pod.Identities(), func(name string) bool { return name == string(providers.ViaNode) })
			if cloud := pod.MainCloud(); pod.HostNetwork && len(identities) > 0 && !cloud.HasTokenFile {
				named = append(named, fmt.Sprintf("%s/%s is given %s by %s", pod.Namespace, pod.Pod, strings.Join(identities, ", "), cloud.Source))
			}
		}
	case err != nil:
		return found(NotChecked, "neither a proxy nor the API server lists the node's pods")
	case n.NodeName == "":
		return found(NotChecked, "the node's name is not known; pass --node-name")
	default:
		for _, pod := range c.pods {
			identity := cmp.Or(pod.Metadata.Annotations["iam.amazonaws.com/role"], pod.Metadata.Labels["aadpodidbinding"])
			if finished := pod.Status.Phase == "Succeeded" || pod.Status.Phase == "Failed"; pod.Spec.HostNetwork && identity != "" && !finished {
				named = append(named, fmt.Sprintf("%s/%s names %.200q", pod.Metadata.Namespace, pod.Metadata.Name, identity))
			}
		}
	}
	if len(named) == 0 {
		return found(OK, "no hostNetwork pod names an identity")
	}
	return found(Warning, "hostNetwork pods are not served: these get the node's identity, not their own").because(named...).
		fix("# Turn hostNetwork off, or have the pod exchange its own token (IRSA or Azure Workload Identity, with their webhook).")
}
