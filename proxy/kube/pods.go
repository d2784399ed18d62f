package kube

import (
	"context"
	"reflect"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const (
	// maxAnnotation is one byte more than a policy accepts, so that a value that
	// was cut is refused, and never read as a shorter value.
	maxAnnotation = 16<<10 + 1

	mirrorAnnotation = "kubernetes.io/config.mirror"
)

// wirePod is the part of the API's pod that is decoded.
type wirePod struct {
	Object
	Spec struct {
		ServiceAccountName string `json:"serviceAccountName"`
		HostNetwork        bool   `json:"hostNetwork"`
		RuntimeClassName   string `json:"runtimeClassName"`
		Containers         []struct {
			Env []struct {
				Name string `json:"name"`
			} `json:"env"`
		} `json:"containers"`
	} `json:"spec"`
	Status struct {
		Phase string `json:"phase"`
	} `json:"status"`
}

// storedPod is one version of an unfinished pod of this node. The store's lock protects it.
type storedPod struct {
	Entry
	// own holds the fields that come from the pod's own object, and none from its dependencies.
	own policy.Pod
	// sandboxUID is the UID by which the container runtime knows the pod.
	sandboxUID   string
	terminating  bool
	dependencies []*dependency
}

// keptPod keeps only the fields that the proxy needs, as soon as a pod is decoded. So a whole list
// of pods is never in memory with its annotations and environments. A finished pod is not kept.
func keptPod(wire wirePod) (*storedPod, bool) {
	if wire.Status.Phase == "Succeeded" || wire.Status.Phase == "Failed" {
		return nil, false
	}
	meta := wire.Metadata
	p := &storedPod{
		Entry: Entry{Running: wire.Status.Phase == "Running"},
		own: policy.Pod{
			Namespace: meta.Namespace, Name: meta.Name, UID: meta.UID,
			ServiceAccount: wire.Spec.ServiceAccountName,
			Labels:         meta.Labels, Annotations: keptAnnotations(meta.Annotations),
			HostNetwork: wire.Spec.HostNetwork, RuntimeClass: wire.Spec.RuntimeClassName,
		},
		sandboxUID:  meta.UID,
		terminating: meta.DeletionTimestamp != "",
	}
	for _, container := range wire.Spec.Containers {
		for _, env := range container.Env {
			if policy.IsTokenVariable(env.Name) && !slices.Contains(p.own.TokenVariables, env.Name) {
				p.own.TokenVariables = append(p.own.TokenVariables, env.Name)
			}
		}
	}
	// A static pod runs under a UID of the kubelet's own, which its mirror pod has in
	// an annotation. Mirror pods have no service account.
	if uid := meta.Annotations[mirrorAnnotation]; uid != "" && p.own.ServiceAccount == "" {
		p.sandboxUID = uid
	}
	return p, true
}

// keptAnnotations drops all but the annotations that name or allow an identity.
func keptAnnotations(all map[string]string) map[string]string {
	var kept map[string]string
	for key, value := range all {
		if policy.ReadsAnnotation(key) {
			if kept == nil {
				kept = map[string]string{}
			}
			kept[key] = strings.Clone(value[:min(len(value), maxAnnotation)])
		}
	}
	return kept
}

// setPods makes the store hold exactly these pods. Any watch that it starts lasts until ctx ends.
func (s *Store) setPods(ctx context.Context, pods map[objectName]*storedPod) {
	s.mu.Lock()
	defer s.mu.Unlock()
	changed := false
	for name, p := range pods {
		old := s.pods[name]
		if old == p {
			continue
		}
		// The new version of the pod adds its dependencies before the old version drops them, so no watch
		// restarts.
		s.addDependencies(ctx, p)
		if old != nil {
			p.Pod = old.Pod
			s.dropDependencies(old)
		}
		s.pods[name] = p
		if p.update() || old == nil || old.Running != p.Running || old.terminating != p.terminating {
			changed = true
		}
	}
	for name, old := range s.pods {
		if pods[name] == nil {
			s.dropDependencies(old)
			delete(s.pods, name)
			changed = true
		}
	}
	s.podWatch.listed = true
	s.reachMilestones()
	if changed {
		s.changed.Notify()
	}
}

// update sets Pod from the pod's own fields and its dependencies, and reports whether Pod
// changed. An unchanged Pod keeps its pointer, under which the broker caches its decisions.
func (p *storedPod) update() bool {
	pod, before := p.own, p.Pod
	var bindings, identities map[objectName]AzureSpec
	for _, d := range p.dependencies {
		if p.Missing = d.missing(p.terminating); p.Missing != nil {
			p.Pod = nil
			return before != nil
		}
		switch d.key.resource {
		case namespaces:
			pod.NamespaceLabels, pod.NamespaceAnnotations = d.labels, d.annotations
		case serviceAccounts:
			pod.ServiceAccountAnnotations = d.annotations
		case azureBindings:
			bindings = d.azure
		case azureIdentities:
			identities = d.azure
		}
	}
	pod.AzureBindings = selectBindings(pod.Labels[bindingLabel], bindings, identities)
	if reflect.DeepEqual(before, &pod) {
		p.own.Labels, p.own.Annotations = before.Labels, before.Annotations // one copy is enough
		return false
	}
	p.Pod = &pod
	return true
}
