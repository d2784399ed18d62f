package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

const staticCallers = "callers are static"

// cluster is a client of the API server, which has answered unless there is an error.
type cluster struct {
	client *kube.Client
	// pods are this node's, if its name is known.
	pods []clusterPod
}

type clusterPod struct {
	kube.Object
	Spec struct {
		HostNetwork        bool   `json:"hostNetwork"`
		ServiceAccountName string `json:"serviceAccountName"`
		RuntimeClassName   string `json:"runtimeClassName"`
	} `json:"spec"`
	Status struct {
		Phase string `json:"phase"`
	} `json:"status"`
}

func (n *node) askCluster() (c cluster, err error) {
	if n.StaticCallers {
		return c, errors.New(staticCallers)
	}
	if c.client, err = kube.New(kube.Config{Kubeconfig: n.Kubeconfig, NodeName: n.NodeName}); err != nil {
		return c, err
	}
	ctx, cancel := context.WithTimeout(n.ctx, patience)
	defer cancel()
	if n.NodeName == "" {
		_, err = kube.Get[struct{}](ctx, c.client, "/version")
		return c, err
	}
	// Any resource version will do, which spares the server a scan of all pods.
	c.pods, err = kube.List[clusterPod](ctx, c.client, "/api/v1/pods",
		url.Values{"fieldSelector": {"spec.nodeName=" + n.NodeName}, "resourceVersion": {"0"}})
	return c, err
}

// runningPods lists the node's running pods that have a network of their own. It is
// empty if the API server does not answer.
func (n *node) runningPods() []clusterPod {
	c, _ := n.cluster()
	return slices.DeleteFunc(slices.Clone(c.pods), func(pod clusterPod) bool { return pod.Spec.HostNetwork || pod.Status.Phase != "Running" })
}

func withoutClusterIP() []string {
	return []string{
		"# To reach the API server without its ClusterIP, take its address from 'kubectl get endpointslice kubernetes':",
		helmSet(`apiServer.host="$HOST"`, `apiServer.port="$PORT"`),
	}
}

func checkAPIServer(n *node) finding {
	c, err := n.cluster()
	var watch []string
	if n.Proxy != nil && n.Proxy.Callers.Fault != "" {
		watch = []string{fmt.Sprintf("the proxy's watch has failed since %s: %s", n.Proxy.Callers.FaultSince.Format(time.RFC3339), n.Proxy.Callers.Fault)}
	}
	switch {
	case c.client == nil && watch == nil:
		return found(NotChecked, "%v", err)
	case c.client != nil && kube.IsForbidden(err):
		return found(Failure, "%s does not let this user list pods", c.client.Server()).because(err.Error()).
			fix("# The chart's ClusterRole grants what is needed:", "kubectl describe clusterrolebinding imds-proxy")
	case c.client != nil && err != nil:
		return found(Failure, "%s cannot be used, so new pods are not recognised", c.client.Server()).
			because(err.Error()).because(watch...).fix(withoutClusterIP()...)
	case watch != nil:
		return found(Failure, "the proxy is not watching the API server, so new pods are not recognised").because(watch...).fix("imds-proxy status")
	}
	return found(OK, "%s answers", c.client.Server())
}
