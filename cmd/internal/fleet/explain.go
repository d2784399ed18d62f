package fleet

import (
	"context"
	"fmt"
	"io"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Explanation is a node's, with the node's name.
type Explanation struct {
	Node string `json:"node"`
	*report.Explanation
}

// Explain asks the proxy on a pod's node about that pod.
func Explain(ctx context.Context, cfg Config, namespace, name string) (*Explanation, error) {
	core, err := corev1client.NewForConfig(cfg.REST)
	if err != nil {
		return nil, err
	}
	pod, err := core.Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, fmt.Errorf("in namespace %s: %w", namespace, err)
	case pod.Spec.NodeName == "":
		return nil, fmt.Errorf("the pod %s/%s is on no node yet, so no proxy knows it", namespace, name)
	case pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed:
		return nil, fmt.Errorf("the pod %s/%s has finished, and its proxy has forgotten it; 'kubectl describe pod' shows any refusal as an Event", namespace, name)
	}
	cfg.Names = []string{pod.Spec.NodeName}
	f, err := Open(ctx, cfg)
	if err != nil {
		return nil, err
	}
	n := f.nodes[0]
	if n.proxy == nil {
		return nil, fmt.Errorf("the pod is on %s, which has no proxy, so nothing keeps it from the node's identity", n.name())
	}
	explanation, err := run[report.Explanation](ctx, f, n, "explain", namespace+"/"+name)
	if err != nil {
		return nil, fmt.Errorf("asking %s on %s: %w", n.proxy.Name(), n.name(), err)
	}
	return &Explanation{n.name(), explanation}, nil
}

// Print writes the node's own page.
func (e *Explanation) Print(w io.Writer) {
	e.Explanation.Print(w)
	fmt.Fprintf(w, "\nAnswered by the proxy on %s.\n", e.Node)
}

// Err is nil: a pod that gets nothing has been explained as well as any.
func (e *Explanation) Err() error { return nil }
