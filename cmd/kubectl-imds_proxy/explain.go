package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func newExplainCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain [NAMESPACE/]POD",
		Short: "Say what a pod gets from the proxy, and why",
		Long: `Explain finds the pod's node, and asks the proxy there what the pod gets, by which
rule, what state its credentials are in, and which requests were recently refused.`,
		Example: `  kubectl imds-proxy explain api-0 -n payments
  kubectl imds-proxy explain payments/api-0 -o json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one pod, as POD or NAMESPACE/POD")
			}
			return nil
		},
		ValidArgsFunction: completeNames(kubectl, "pods", true),
	}
	attachFleet(cmd, kubectl, answerTimeout, askExplain)
	return cmd
}

// explainReport is one node's explanation, with the node's name.
type explainReport struct {
	Node string `json:"node"`
	*report.Explanation
}

func askExplain(ctx context.Context, f *fleet, args []string) (result, error) {
	// 'kubectl get pods -o name' prints pod/NAME.
	namespace, name, qualified := strings.Cut(strings.TrimPrefix(strings.TrimSpace(args[0]), "pod/"), "/")
	if !qualified {
		namespace, name = f.namespace, namespace
	}
	pod, err := f.core.Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, fmt.Errorf("in namespace %s: %w", namespace, err)
	case pod.Spec.NodeName == "":
		return nil, fmt.Errorf("the pod %s/%s is on no node yet, so no proxy knows it", namespace, name)
	case pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed:
		return nil, fmt.Errorf("the pod %s/%s has finished, and its proxy has forgotten it; 'kubectl describe pod' shows any refusal as an Event", namespace, name)
	}
	if err := f.findNodes(ctx, []string{pod.Spec.NodeName}); err != nil {
		return nil, err
	}
	n := f.nodes[0]
	if n.proxy == nil {
		return nil, fmt.Errorf("the pod is on %s, which has no proxy, so nothing keeps it from the node's identity", n.Name)
	}
	explanation, err := runInProxy[report.Explanation](ctx, f, n.proxy, "explain", namespace+"/"+name)
	if err == nil && explanation.Known && lacksClouds(explanation.PodStatus) {
		err = errUnreadable
	}
	if err != nil {
		return nil, fmt.Errorf("asking %s on %s: %w", n.proxy.Name(), n.Name, err)
	}
	return &explainReport{n.Name, explanation}, nil
}

// Print writes the node's explanation, and names the node.
func (e *explainReport) Print(w io.Writer) {
	e.Explanation.Print(w)
	fmt.Fprintf(w, "\nAnswered by the proxy on %s.\n", e.Node)
}

// Err is always nil, because explain succeeds also for a pod that gets nothing.
func (e *explainReport) Err() error { return nil }
