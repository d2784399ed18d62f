package doctor

import (
	"fmt"
	"slices"
	"sync"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// checkPodRequest has the proxy send a request to the metadata address from inside a
// few pods. One pod is not enough, since a pod may keep that address for itself.
func checkPodRequest(n *node) finding {
	const sample = 3
	switch {
	case !n.Intercept:
		return found(NotChecked, noListeners)
	case n.podNetwork() == nil || n.Explain == nil:
		return found(NotChecked, "no proxy that enters pods is running")
	}
	// A pod has an address once its network exists. A sandboxed pod's own requests
	// take another way than the one that is tried here.
	pods := slices.DeleteFunc(slices.Clone(n.Proxy.Pods), func(pod report.PodStatus) bool {
		return pod.HostNetwork || !pod.Addr.IsValid() || looksSandboxed(pod.RuntimeClass)
	})
	pods = pods[:min(len(pods), sample)]
	explanations, errs := make([]*report.Explanation, len(pods)), make([]error, len(pods))
	var group sync.WaitGroup
	for i, pod := range pods {
		group.Go(func() { explanations[i], errs[i] = n.Explain(n.ctx, pod.String()) })
	}
	group.Wait()

	var reached, lost, unasked, fix []string
	for i, pod := range pods {
		switch {
		case errs[i] != nil:
			unasked = append(unasked, fmt.Sprintf("%s: %v", pod, errs[i]))
		case explanations[i].Reach == nil: // the pod has gone, or pod-network names it
		case explanations[i].Reach.Reached:
			reached = append(reached, pod.String())
		default:
			lost = append(lost, fmt.Sprintf("%s: %s", pod, explanations[i].Reach.Detail))
			fix = append(fix, "imds-proxy explain "+quote(pod.String()))
		}
	}
	const causes = "# Look in the pod for a firewall, a tunnel or an address of its own that takes the request. To ask again:"
	switch {
	case len(lost) > 0 && len(reached) == 0:
		return found(Failure, "a request from inside a pod does not reach the proxy").because(lost...).fix(causes).fix(fix...)
	case len(lost) > 0:
		return found(Warning, "a request from inside %s reaches the proxy, but not from every pod", reached[0]).because(lost...).fix(causes).fix(fix...)
	case len(reached) > 0:
		return found(OK, "a request from inside %s reaches the proxy", reached[0])
	}
	return found(NotChecked, "the proxy knows no running pod to ask from").because(unasked...)
}
