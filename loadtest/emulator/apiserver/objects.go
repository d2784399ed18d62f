package apiserver

import (
	"cmp"
	"encoding/json"
	"maps"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
)

// historyLength is how many changes a watch can fall behind before it expires.
const historyLength = 4096

type key struct{ resource, namespace, name string }

type object struct {
	key
	// node is a pod's spec.nodeName.
	node   string
	labels map[string]string
	data   json.RawMessage
}

type change struct {
	kind    string
	object  object
	version int
	at      time.Time
}

// Pod describes a pod. Only its name is needed.
type Pod struct {
	// Namespace and ServiceAccount are "default" if empty.
	Namespace, Name, ServiceAccount string
	// UID is made up if empty, and Node is NodeName.
	UID, Node           string
	Labels, Annotations map[string]string
	// IPs are status.podIPs, which the kubelet fills in late.
	IPs []string
	// Phase, if empty, is Running for a pod with IPs and Pending for one without.
	Phase corev1.PodPhase
	// RuntimeClass is spec.runtimeClassName.
	RuntimeClass string
	// Env names the variables of its container.
	Env                                []string
	HostNetwork, Terminating, Finished bool
}

// PutPod creates or replaces a pod, and returns it with the blanks filled in.
// It creates the namespace and the service account if they are missing.
func (s *Server) PutPod(p Pod) Pod {
	p.Namespace, p.ServiceAccount = cmp.Or(p.Namespace, "default"), cmp.Or(p.ServiceAccount, "default")
	p.UID, p.Node = cmp.Or(p.UID, string(uuid.NewUUID())), cmp.Or(p.Node, NodeName)
	s.edit(func() {
		if _, ok := s.objects[key{"namespaces", "", p.Namespace}]; !ok {
			s.put("namespaces", &corev1.Namespace{ObjectMeta: meta("", p.Namespace, nil)})
		}
		if _, ok := s.objects[key{"serviceaccounts", p.Namespace, p.ServiceAccount}]; !ok {
			s.put("serviceaccounts", &corev1.ServiceAccount{ObjectMeta: meta(p.Namespace, p.ServiceAccount, nil)})
		}
		s.put("pods", p.Object())
	})
	return p
}

// Object is the pod as the API server holds it.
func (p Pod) Object() *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: meta(p.Namespace, p.Name, p.Annotations),
		Spec: corev1.PodSpec{
			NodeName: p.Node, ServiceAccountName: p.ServiceAccount, HostNetwork: p.HostNetwork,
			Containers: []corev1.Container{{Name: "main"}},
		},
		Status: corev1.PodStatus{Phase: corev1.PodPending},
	}
	pod.UID, pod.Labels = types.UID(p.UID), p.Labels
	for _, name := range p.Env {
		pod.Spec.Containers[0].Env = append(pod.Spec.Containers[0].Env, corev1.EnvVar{Name: name, Value: "set"})
	}
	for _, ip := range p.IPs {
		pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, p.IPs[0]
		pod.Status.PodIPs = append(pod.Status.PodIPs, corev1.PodIP{IP: ip})
	}
	if p.Terminating {
		pod.DeletionTimestamp = new(metav1.Now())
	}
	if p.Finished {
		pod.Status.Phase = corev1.PodSucceeded
	}
	pod.Status.Phase = cmp.Or(p.Phase, pod.Status.Phase)
	if p.RuntimeClass != "" {
		pod.Spec.RuntimeClassName = &p.RuntimeClass
	}
	return pod
}

// DeletePod removes a pod at once.
func (s *Server) DeletePod(p Pod) { s.Delete("pods", cmp.Or(p.Namespace, "default"), p.Name) }

// PutNamespace creates or replaces a namespace.
func (s *Server) PutNamespace(name string, annotations map[string]string) {
	s.Put("namespaces", &corev1.Namespace{ObjectMeta: meta("", name, annotations)})
}

// PutServiceAccount creates or replaces a service account.
func (s *Server) PutServiceAccount(namespace, name string, annotations map[string]string) {
	s.Put("serviceaccounts", &corev1.ServiceAccount{ObjectMeta: meta(namespace, name, annotations)})
}

// PutConfigMap creates or replaces a ConfigMap.
func (s *Server) PutConfigMap(namespace, name string, data map[string]string) {
	s.Put("configmaps", &corev1.ConfigMap{ObjectMeta: meta(namespace, name, nil), Data: data})
}

type customObject struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              json.RawMessage `json:"spec"`
}

// PutAzureIdentity creates or replaces an AzureIdentity with a spec in JSON.
func (s *Server) PutAzureIdentity(namespace, name, spec string) {
	s.Put("azureidentities", &customObject{meta(namespace, name, nil), json.RawMessage(spec)})
}

// PutAzureBinding creates or replaces an AzureIdentityBinding.
func (s *Server) PutAzureBinding(namespace, name, identity, selector string) {
	spec := encode(map[string]string{"azureIdentity": identity, "selector": selector})
	s.Put("azureidentitybindings", &customObject{meta(namespace, name, nil), spec})
}

// Put creates or replaces any object of a resource, such as "pods".
func (s *Server) Put(resource string, value metav1.Object) { s.edit(func() { s.put(resource, value) }) }

// Delete removes any object. A namespace has no namespace of its own.
func (s *Server) Delete(resource, namespace, name string) {
	s.edit(func() {
		o, ok := s.objects[key{resource, namespace, name}]
		if !ok {
			return
		}
		delete(s.objects, o.key)
		// The event has the object as it last was, at the version of its deletion.
		whole := decode[map[string]json.RawMessage](o.data)
		metadata := decode[metav1.ObjectMeta](whole["metadata"])
		metadata.ResourceVersion = strconv.Itoa(s.version + 1)
		whole["metadata"] = encode(metadata)
		o.data = encode(whole)
		s.record("DELETED", o)
	})
}

func (s *Server) put(resource string, value metav1.Object) {
	value.SetResourceVersion(strconv.Itoa(s.version + 1))
	o := object{key: key{resource, value.GetNamespace(), value.GetName()}, labels: maps.Clone(value.GetLabels()), data: encode(value)}
	if pod, ok := value.(*corev1.Pod); ok {
		o.node = pod.Spec.NodeName
	}
	kind := "ADDED"
	if _, ok := s.objects[o.key]; ok {
		kind = "MODIFIED"
	}
	s.objects[o.key] = o
	s.record(kind, o)
}

func (s *Server) record(kind string, o object) {
	s.version++
	s.history = append(s.history, change{kind, o, s.version, time.Now()})
	if len(s.history) > historyLength {
		s.oldest, s.history = s.history[0].version, s.history[1:]
	}
}

func meta(namespace, name string, annotations map[string]string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: namespace, Name: name, Annotations: annotations}
}

// encode and decode are for the server's own values, so a failure is a bug in the test.
func encode[T any](value T) json.RawMessage {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return data
}

func decode[T any](data json.RawMessage) (value T) {
	if err := json.Unmarshal(data, &value); err != nil {
		panic(err)
	}
	return value
}
