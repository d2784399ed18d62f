package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// podTimeout leaves time to pull the image.
const podTimeout = 2 * time.Minute

func newVerifyCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Prove from real pods that their requests reach the proxy, and nothing else",
		Long: `Verify starts a short-lived, unprivileged pod of the proxy's image on a node of each
kind, and reports from there: served as itself, refused, hanging, or reaching the
real service. It reads none of the node's secrets, and removes its pods, also when
interrupted. It exits 1 on a bypass, and on any other failure.

With a service account that has identities, the pod also fetches each cloud's
credentials, and discards them.`,
		Example: `  kubectl imds-proxy verify
  kubectl imds-proxy verify -n payments --service-account api --all-nodes`,
		Args: cobra.NoArgs,
	}
	var flags verifyFlags
	cmd.Flags().StringVar(&flags.serviceAccount, "service-account", "default", "`NAME` of the pods' service account")
	cmd.Flags().StringVar(&flags.image, "image", "", "`IMAGE` of the pods (default: that of each node's proxy)")
	cmd.Flags().BoolVar(&flags.allNodes, "all-nodes", false, "try every node, not one of each kind")
	_ = cmd.RegisterFlagCompletionFunc("service-account", completeNames(kubectl, "serviceaccounts", true)) // the flag exists
	return askNodes(cmd, kubectl, podTimeout, flags.verify)
}

type verifyFlags struct {
	serviceAccount, image string
	allNodes              bool
}

// verifyReport is what the pods found, on one node of each kind.
type verifyReport struct {
	Trials []*trial `json:"trials"`
	// Skipped nodes cannot run the pod.
	Skipped groups[string] `json:"skipped"`
}

// A trial is one pod's run on one node.
type trial struct {
	Node string `json:"node"`
	Kind string `json:"kind"`
	// StandsFor names the nodes that this trial represents.
	StandsFor []string `json:"standsFor"`
	// Probe is nil if the pod did not report.
	*report.Probe
	// Error says why the pod did not report, or why it was not deleted.
	Error string `json:"error,omitempty"`
}

// verify runs a pod on one node of each kind. It deletes the pods even if ctx ends.
func (flags *verifyFlags) verify(ctx context.Context, f *fleet, _ []string) (result, error) {
	var kinds groups[*node]
	var skipped groups[string]
	// The first node of each kind is tried, so nodes that accept pods go first.
	slices.SortStableFunc(f.nodes, func(a, b *node) int { return cmp.Compare(b.fitness(), a.fitness()) })
	for _, n := range f.nodes {
		switch why := n.unsupported(); {
		case why != "":
			skipped.add(why, n, why)
		case flags.allNodes || len(f.nodeNames) > 0:
			kinds.add(n.Name, n, n)
		default:
			kinds.add(n.kind(), n, n)
		}
	}
	f.progress.Show(fmt.Sprintf("starting %s in namespace %s", report.Count(len(kinds), "pod"), f.namespace))
	trials, errs := make([]*trial, len(kinds)), make([]error, len(kinds))
	f.inParallel(ctx, "tried", len(kinds), func(i int) {
		n := kinds[i].Value
		trials[i] = &trial{Node: n.Name, Kind: n.kind(), StandsFor: kinds[i].Nodes}
		if trials[i].Probe, errs[i] = f.runProbe(ctx, n, flags); errs[i] != nil {
			trials[i].Error = oneLine(errs[i].Error())
		}
	})
	if cause := context.Cause(ctx); cause != nil {
		leftovers := slices.DeleteFunc(errs, func(err error) bool { return !errors.Is(err, errLeftBehind) })
		return nil, errors.Join(cause, errors.Join(leftovers...))
	}
	return &verifyReport{trials, skipped.largestFirst()}, nil
}

// fitness is higher for a node that is more likely to start a pod.
func (n *node) fitness() int {
	switch {
	case !n.ready():
		return 0
	case n.Spec.Unschedulable:
		return 1
	}
	return 2
}

// poolLabels name a node's pool. The nodes of a pool share their boot settings.
var poolLabels = []string{
	"eks.amazonaws.com/nodegroup", "alpha.eksctl.io/nodegroup-name", "karpenter.sh/nodepool", "kubernetes.azure.com/agentpool", "kops.k8s.io/instancegroup",
}

// kind describes a node. On nodes of the same kind, a pod's packets should take the same path.
func (n *node) kind() string {
	var parts []string
	for _, label := range poolLabels {
		if pool := n.Labels[label]; pool != "" {
			parts = []string{"pool " + pool}
		}
	}
	info := n.Status.NodeInfo
	parts = append(parts, info.OSImage, info.KernelVersion, info.Architecture, info.ContainerRuntimeVersion)
	if n.proxy == nil {
		parts = append(parts, "NO PROXY")
	} else {
		parts = append(parts, n.installation.Name+" at "+n.proxy.Proxy().Image)
	}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
}

// Err is nil only if every trial ran and passed.
func (v *verifyReport) Err() error {
	var bypassed, failed []string
	for _, trial := range v.Trials {
		switch {
		case trial.Probe != nil && trial.Outcome == report.Bypass:
			bypassed = append(bypassed, trial.Node)
		case trial.Error != "" || len(trial.Failed()) > 0:
			failed = append(failed, trial.Node)
		}
	}
	switch {
	case len(bypassed) > 0:
		return fmt.Errorf("pods bypass the proxy on %s", nodeList(bypassed))
	case len(failed) > 0:
		return fmt.Errorf("not verified on %s", nodeList(failed))
	case len(v.Trials) == 0:
		return errors.New("no node can run the pod, so nothing was verified")
	}
	return nil
}

// Print writes each trial's findings.
func (v *verifyReport) Print(w io.Writer) {
	for i, trial := range v.Trials {
		if i > 0 {
			fmt.Fprintln(w)
		}
		outcome := "not run"
		if trial.Probe != nil {
			outcome = string(trial.Outcome)
		}
		fmt.Fprintf(w, "%s: %s, for %s (%s)\n", trial.Node, strings.ToUpper(outcome), report.Count(len(trial.StandsFor), "node"), oneLine(trial.Kind))
		if trial.Probe != nil {
			trial.Print(w)
		}
		if trial.Error != "" {
			report.Finding{Check: "pod", Result: report.Failure, Summary: trial.Error}.Print(w)
		}
	}
	for _, line := range v.Skipped.lines() {
		fmt.Fprintln(w, "\nSkipped:", line)
	}
}

const (
	probeName = "imds-proxy-verify"
	// writeTimeout limits the calls that create and delete the pod, which an interrupt does not cancel.
	writeTimeout = 15 * time.Second
	pollInterval = 500 * time.Millisecond
	nobody       = int64(65534)
)

var errLeftBehind = errors.New("a pod was left behind")

// runProbe runs one pod on a node, reads its report, and deletes it.
func (f *fleet) runProbe(ctx context.Context, n *node, flags *verifyFlags) (_ *report.Probe, err error) {
	if !n.ready() {
		return nil, errors.New("the node is not ready")
	}
	pod, pods := f.probePod(n, flags), f.core.Pods(f.namespace)
	// An interrupt does not cancel the create, which could then take effect after the delete.
	creating, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	_, err = pods.Create(creating, pod, metav1.CreateOptions{})
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("%w; choose another --namespace or --service-account", err)
	}
	defer func() {
		deleting, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
		defer cancel()
		if failure := pods.Delete(deleting, pod.Name, metav1.DeleteOptions{}); failure != nil && !apierrors.IsNotFound(failure) {
			err = errors.Join(err, fmt.Errorf("%w (%w); run: kubectl delete pod --namespace %s %s", errLeftBehind, failure, pod.Namespace, pod.Name))
		}
	}()
	if err != nil {
		return nil, err
	}
	ctx, cancel = context.WithTimeout(ctx, f.timeout)
	defer cancel()
	if err := f.waitForProbe(ctx, pod); err != nil {
		return nil, err
	}
	output, err := pods.GetLogs(pod.Name, &corev1.PodLogOptions{Container: probeName, LimitBytes: new(int64(1 << 20))}).Do(ctx).Raw()
	if err != nil {
		return nil, fmt.Errorf("reading the pod's log: %w", err)
	}
	var probe report.Probe
	if json.Unmarshal(output, &probe) == nil && probe.Outcome != "" {
		return &probe, nil
	}
	return nil, fmt.Errorf("the pod made no report: %s", output)
}

// waitForProbe returns once the probe has run, or once it is clear that it will not start.
func (f *fleet) waitForProbe(ctx context.Context, pod *corev1.Pod) error {
	state := "its node has not reported on it"
	err := wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		now, err := f.core.Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		for _, container := range now.Status.ContainerStatuses {
			switch waiting := container.State.Waiting; {
			case container.Name != probeName:
			case container.State.Terminated != nil:
				return true, nil
			case waiting == nil:
				state = "it is running"
			case strings.Contains(waiting.Reason, "Image"):
				return false, fmt.Errorf("%s: %s; give an --image that this namespace can pull, or use the proxy's --namespace", waiting.Reason, waiting.Message)
			default:
				state = strings.TrimSpace(waiting.Reason + " " + waiting.Message)
			}
		}
		if now.Status.Phase == corev1.PodFailed {
			return false, fmt.Errorf("the pod did not start: %s %s", now.Status.Reason, now.Status.Message)
		}
		return false, nil
	})
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("the pod did not end within %s: %s", f.timeout, state)
	}
	return err
}

// probePod returns a pod that meets the restricted Pod Security level, and has no token for the API server.
func (f *fleet) probePod(n *node, flags *verifyFlags) *corev1.Pod {
	installation := cmp.Or(n.installation, f.installations[0])
	proxy := cmp.Or(n.proxy, installation.Template)
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: f.namespace, Name: probeName + "-" + rand.String(8),
			// Injection is turned off, because a service mesh's sidecar would answer the probe itself, and
			// hide what the network does.
			Labels:      map[string]string{"app.kubernetes.io/name": probeName, "sidecar.istio.io/inject": "false"},
			Annotations: map[string]string{"linkerd.io/inject": "disabled"},
		},
		Spec: corev1.PodSpec{
			NodeName: n.Name, ServiceAccountName: flags.serviceAccount, RestartPolicy: corev1.RestartPolicyNever,
			AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
			ActiveDeadlineSeconds: new(int64(f.timeout/time.Second) + 1), TerminationGracePeriodSeconds: new(int64(1)),
			Containers: []corev1.Container{{
				Name: probeName, Image: cmp.Or(flags.image, proxy.Proxy().Image), ImagePullPolicy: corev1.PullIfNotPresent,
				Command: []string{proxyPath, "probe", "--output=json", "--pod-uid=$(POD_UID)", "--federate=" + strings.Join(installation.Settings.Federate, ",")},
				Env:     []corev1.EnvVar{{Name: "POD_UID", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}}}},
				Resources: corev1.ResourceRequirements{
					Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m"), corev1.ResourceMemory: resource.MustParse("32Mi")},
					Limits:   corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("500m"), corev1.ResourceMemory: resource.MustParse("128Mi")},
				},
				SecurityContext: &corev1.SecurityContext{
					RunAsNonRoot: new(true), RunAsUser: new(nobody), RunAsGroup: new(nobody),
					AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
					Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
					SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
				},
			}},
		},
	}
	// Each taint is named, because some clusters refuse a pod that tolerates all taints.
	for _, taint := range n.Spec.Taints {
		if taint.Effect == corev1.TaintEffectNoExecute {
			pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{Key: taint.Key, Operator: corev1.TolerationOpExists})
		}
	}
	if f.namespace == installation.Namespace {
		for _, secret := range proxy.Spec.ImagePullSecrets {
			pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: secret.Name})
		}
	}
	return pod
}
