package kube

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const (
	// maxAnnotation is one byte more than a policy accepts, so that a value that
	// was cut is refused, and never read as a shorter one.
	maxAnnotation = 16<<10 + 1

	bindingLabel     = "aadpodidbinding"
	mirrorAnnotation = "kubernetes.io/config.mirror"
)

// keptAnnotations drops all but the annotations that name or allow an identity.
func (c *StoreConfig) keptAnnotations(all map[string]string) map[string]string {
	var kept map[string]string
	for key, value := range all {
		if c.KeepAnnotation(key) {
			if kept == nil {
				kept = map[string]string{}
			}
			kept[key] = strings.Clone(value[:min(len(value), maxAnnotation)])
		}
	}
	return kept
}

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

// podObject is what is kept of a pod.
type podObject struct {
	// Object has only the resource version.
	Object
	pod policy.Pod
	// sandboxUID is the UID by which the runtime knows the pod.
	sandboxUID  string
	running     bool
	terminating bool
	finished    bool
}

func (p *podObject) UnmarshalJSON(data []byte) error {
	var wire wirePod
	if err := json.Unmarshal(data, &wire); err != nil {
		return err
	}
	meta := wire.Metadata
	*p = podObject{
		Object: Object{Metadata: Meta{ResourceVersion: meta.ResourceVersion}},
		pod: policy.Pod{
			Namespace: meta.Namespace, Name: meta.Name, UID: meta.UID,
			ServiceAccount: wire.Spec.ServiceAccountName,
			Labels:         meta.Labels, Annotations: meta.Annotations,
			HostNetwork: wire.Spec.HostNetwork, RuntimeClass: wire.Spec.RuntimeClassName, TokenVariables: wire.variables(),
		},
		sandboxUID:  meta.UID,
		running:     wire.Status.Phase == "Running",
		terminating: meta.DeletionTimestamp != "",
		finished:    wire.Status.Phase == "Succeeded" || wire.Status.Phase == "Failed",
	}
	// A static pod runs under the kubelet's own UID, which its mirror quotes.
	// Mirrors have no service account.
	if uid := meta.Annotations[mirrorAnnotation]; uid != "" && p.pod.ServiceAccount == "" {
		p.sandboxUID = uid
	}
	return nil
}

func (p *wirePod) variables() (names []string) {
	for _, container := range p.Spec.Containers {
		for _, env := range container.Env {
			names = append(names, env.Name)
		}
	}
	return names
}

// trim cuts a pod down as soon as it is decoded, so that a whole list of pods is
// never in memory with its annotations and environments.
func (c *StoreConfig) trim(p *podObject) {
	var kept []string
	for _, name := range p.pod.TokenVariables {
		if c.KeepVariable(name) && !slices.Contains(kept, name) {
			kept = append(kept, name)
		}
	}
	p.pod.Annotations, p.pod.TokenVariables = c.keptAnnotations(p.pod.Annotations), kept
}

func (p *podObject) name() podName { return podName{p.pod.Namespace, p.pod.Name} }

// azureObject is an AzureIdentity or an AzureIdentityBinding. Their schemas may
// allow anything, and one bad object must not spoil the list.
type azureObject struct {
	Object
	Spec AzureSpec `json:"spec"`
}

// AzureSpec is the spec of an AzureIdentity or an AzureIdentityBinding.
type AzureSpec struct {
	Type       int    `json:"type"`
	ClientID   string `json:"clientID"`
	ResourceID string `json:"resourceID"`
	TenantID   string `json:"tenantID"`

	AzureIdentity string `json:"azureIdentity"`
	Selector      string `json:"selector"`
}

// UnmarshalJSON never fails.
func (s *AzureSpec) UnmarshalJSON(data []byte) error {
	type plain AzureSpec
	if json.Unmarshal(data, (*plain)(s)) != nil {
		s.Type = -1 // of no type that is served
	}
	return nil
}

// selectBindings returns the bindings that select a label's value.
func selectBindings(selector string, bindings, identities map[string]AzureSpec) []policy.AzureBinding {
	var selected []policy.AzureBinding
	for _, name := range slices.Sorted(maps.Keys(bindings)) {
		if binding := bindings[name]; binding.Selector == selector {
			identity, ok := identities[binding.AzureIdentity]
			selected = append(selected, policy.AzureBinding{
				Name: name, Identity: binding.AzureIdentity, Missing: !ok,
				Type: identity.Type, ClientID: identity.ClientID, ResourceID: identity.ResourceID, TenantID: identity.TenantID,
			})
		}
	}
	return selected
}
