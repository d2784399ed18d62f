package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// Pod is a running pod. Requests and commands go out from its network
// namespace, whose Name is NAMESPACE/POD.
type Pod struct {
	*lab.Namespace
	// Object is the pod as it was when it had started.
	Object *corev1.Pod
}

// NewPod describes a pod that runs a command once, or else sleeps.
func NewPod(namespace, name string, command ...string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: corev1.PodSpec{
			Containers:                    []corev1.Container{NewContainer("main", command...)},
			RestartPolicy:                 corev1.RestartPolicyNever,
			TerminationGracePeriodSeconds: new(int64(1)),
			AutomountServiceAccountToken:  new(false),
		},
	}
}

// NewContainer describes a container of [PodImage].
func NewContainer(name string, command ...string) corev1.Container {
	return corev1.Container{Name: name, Image: PodImage, ImagePullPolicy: corev1.PullNever, Command: command}
}

// PodPath is a pod's path on the API server.
func PodPath(pod *corev1.Pod) string {
	return "/api/v1/namespaces/" + pod.Namespace + "/pods/" + pod.Name
}

// AddServiceAccount makes a service account and its namespace, unless they exist.
func (c *Cluster) AddServiceAccount(namespace, name string) {
	c.t.Helper()
	c.createIfMissing("/api/v1/namespaces", namespace)
	c.createIfMissing("/api/v1/namespaces/"+namespace+"/serviceaccounts", name)
}

func (c *Cluster) createIfMissing(collection, name string) {
	c.t.Helper()
	err := c.Call(http.MethodPost, collection, metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name}}, nil)
	if !hasStatus(err, http.StatusConflict) {
		c.must(err, "create "+name+" in "+collection)
	}
}

func hasStatus(err error, status int) bool {
	refusal, refused := errors.AsType[*APIError](err)
	return refused && refusal.Status == status
}

// CreatePod creates a pod, with its namespace and service account, and does not
// wait for it. It is deleted when the test ends.
func (c *Cluster) CreatePod(pod *corev1.Pod) {
	c.t.Helper()
	c.AddServiceAccount(pod.Namespace, cmp.Or(pod.Spec.ServiceAccountName, "default"))
	c.must(c.Call(http.MethodPost, "/api/v1/namespaces/"+pod.Namespace+"/pods", pod, pod), "create the pod "+pod.Name)
	c.t.Cleanup(func() { _ = c.Call(http.MethodDelete, PodPath(pod)+"?gracePeriodSeconds=0", nil, nil) })
}

// StartPod creates a pod and waits until it runs.
func (c *Cluster) StartPod(pod *corev1.Pod) *Pod {
	c.t.Helper()
	c.CreatePod(pod)
	return c.AwaitPod(pod.Namespace, pod.Name)
}

// AwaitPod waits until a pod runs.
func (c *Cluster) AwaitPod(namespace, name string) *Pod {
	c.t.Helper()
	var pod corev1.Pod
	c.Eventually(func() error {
		pod = corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
		if err := c.Call(http.MethodGet, PodPath(&pod), nil, &pod); err != nil {
			return err
		}
		if pod.Status.Phase != corev1.PodRunning || pod.Status.PodIP == "" {
			return fmt.Errorf("%s/%s is not running: %v", namespace, name, &pod.Status)
		}
		return nil
	})
	path := c.lab.Node.Path()
	if !pod.Spec.HostNetwork {
		if path = c.sandboxOf(pod.Status.PodIP); path == "" {
			c.t.Fatalf("no sandbox has the address of %s/%s", namespace, name)
		}
	}
	return &Pod{Namespace: lab.OpenNamespace(c.t, namespace+"/"+name, path), Object: &pod}
}

// sandboxOf is the path of the pod's network namespace that has the address, if any has.
func (c *Cluster) sandboxOf(address string) string {
	sandboxes, _ := filepath.Glob(c.HostPath("/run/netns/*"))
	if found := slices.IndexFunc(sandboxes, func(sandbox string) bool { return hasAddress(sandbox, address) }); found >= 0 {
		return sandboxes[found]
	}
	return ""
}

func hasAddress(sandbox, address string) bool {
	namespace, err := netns.GetFromPath(sandbox)
	if err != nil {
		return false
	}
	defer namespace.Close()
	handle, err := netlink.NewHandleAt(namespace, unix.NETLINK_ROUTE)
	if err != nil {
		return false
	}
	defer handle.Close()
	addresses, _ := handle.AddrList(nil, netlink.FAMILY_ALL)
	return slices.ContainsFunc(addresses, func(a netlink.Addr) bool { return a.IP.String() == address })
}

// DeletePod deletes a pod gracefully, and waits until it is gone.
func (c *Cluster) DeletePod(pod *corev1.Pod) {
	c.t.Helper()
	c.must(c.Call(http.MethodDelete, PodPath(pod), nil, nil), "delete "+pod.Name)
	c.Eventually(func() error {
		if err := c.Call(http.MethodGet, PodPath(pod), nil, nil); !hasStatus(err, http.StatusNotFound) {
			return errors.Join(fmt.Errorf("%s is not gone", pod.Name), err)
		}
		return nil
	})
}

// ask returns the body of a reply whose status is 200.
func (p *Pod) ask(method, target string, headers ...string) (string, error) {
	reply, err := p.Try(context.Background(), method, target, headers...)
	if err == nil && reply.Status != http.StatusOK {
		err = fmt.Errorf("%s %s: %v (%s)", method, target, reply, reply.Reason())
	}
	return reply.Body, err
}
