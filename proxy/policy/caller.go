package policy

import (
	"net/netip"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Caller is who a decision is about. A decision on a pod never depends on Addr.
type Caller struct {
	Addr netip.Addr
	// Pod is nil for a static caller.
	Pod *Pod
}

// Identity names the caller for a provider.
func (c Caller) Identity() providers.Caller {
	if c.Pod == nil {
		return providers.Caller{Addr: c.Addr}
	}
	return providers.Caller{
		Addr:           c.Addr,
		Namespace:      c.Pod.Namespace,
		Pod:            c.Pod.Name,
		UID:            c.Pod.UID,
		ServiceAccount: c.Pod.ServiceAccount,
	}
}

// Pod is all that a decision may depend on. It never changes once made: any
// change to the pod, its namespace, its service account or its bindings makes
// a new value, so a decision holds for as long as the pointer is the same.
type Pod struct {
	Namespace      string
	Name           string
	UID            string
	ServiceAccount string
	Labels         map[string]string
	// NamespaceLabels are the labels of its namespace.
	NamespaceLabels map[string]string

	// These hold only the annotations for which ReadsAnnotation is true.
	Annotations               map[string]string
	NamespaceAnnotations      map[string]string
	ServiceAccountAnnotations map[string]string

	// AzureBindings are the aad-pod-identity bindings in the pod's namespace
	// that select its label, in the order of their names.
	AzureBindings []AzureBinding

	// HostNetwork pods are the node: they have no network namespace of their own.
	HostNetwork bool
	// RuntimeClass decides nothing, but explains why a sandboxed pod gets no answer.
	RuntimeClass string
	// TokenVariables names the pod's environment variables that give an SDK a token to
	// exchange by itself.
	TokenVariables []string
}

// AzureBinding is an AzureIdentityBinding with the AzureIdentity that it names.
type AzureBinding struct {
	Name     string
	Identity string
	// Missing is set when the namespace has no such AzureIdentity.
	Missing    bool
	Type       int
	ClientID   string
	ResourceID string
	TenantID   string
}
