package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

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
			// A service mesh's sidecar would answer the probe itself, and hide what the network does.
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
