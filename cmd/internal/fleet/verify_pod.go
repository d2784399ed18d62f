package fleet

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
	// writeTimeout bounds the two calls that an interrupt does not end.
	writeTimeout = 15 * time.Second
	pollInterval = 500 * time.Millisecond
	nobody       = int64(65534)
)

var errLeftBehind = errors.New("a pod was left behind")

// probe runs one pod on a node, and removes it.
func (f *Fleet) probe(ctx context.Context, n *node, options VerifyOptions) (_ *report.Probe, err error) {
	if !n.Status.Conditions.Has("Ready") {
		return nil, errors.New("the node is not ready")
	}
	pod, pods := f.probePod(n, options), f.core.Pods(options.Namespace)
	// A create that is given up may still take effect, after the delete.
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
	ctx, cancel = context.WithTimeout(ctx, f.cfg.Timeout)
	defer cancel()
	if err := f.awaitEnd(ctx, pod); err != nil {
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
	if strings.Contains(string(output), "unknown command") {
		return nil, fmt.Errorf("the image %s is too old to have the probe; give a newer one with --image", pod.Spec.Containers[0].Image)
	}
	return nil, fmt.Errorf("the pod made no report: %s", output)
}

// awaitEnd returns once the probe has run, or is seen never to start.
func (f *Fleet) awaitEnd(ctx context.Context, pod *corev1.Pod) error {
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
		return fmt.Errorf("the pod did not end within %s: %s", f.cfg.Timeout, state)
	}
	return err
}

// probePod fits the restricted Pod Security level, and has no token for the API server.
func (f *Fleet) probePod(n *node, options VerifyOptions) *corev1.Pod {
	installation := cmp.Or(n.installation, f.installations[0])
	model := cmp.Or(n.proxy, installation.Template)
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: options.Namespace, Name: probeName + "-" + rand.String(8),
			// A mesh's sidecar would answer in the network's place.
			Labels:      map[string]string{"app.kubernetes.io/name": probeName, "sidecar.istio.io/inject": "false"},
			Annotations: map[string]string{"linkerd.io/inject": "disabled"},
		},
		Spec: corev1.PodSpec{
			NodeName: n.name(), ServiceAccountName: options.ServiceAccount, RestartPolicy: corev1.RestartPolicyNever,
			AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
			ActiveDeadlineSeconds: new(int64(f.cfg.Timeout/time.Second) + 1), TerminationGracePeriodSeconds: new(int64(1)),
			Containers: []corev1.Container{{
				Name: probeName, Image: cmp.Or(options.Image, model.Proxy().Image), ImagePullPolicy: corev1.PullIfNotPresent,
				Command: []string{program, "probe", "--output=json", "--pod-uid=$(POD_UID)", "--federate=" + strings.Join(installation.Settings.Federate, ",")},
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
	// Some clusters refuse a toleration of everything.
	for _, taint := range n.Spec.Taints {
		if taint.Effect == string(corev1.TaintEffectNoExecute) {
			pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{Key: taint.Key, Operator: corev1.TolerationOpExists})
		}
	}
	if options.Namespace == installation.Namespace {
		for _, secret := range model.Spec.ImagePullSecrets {
			pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: secret.Name})
		}
	}
	return pod
}
