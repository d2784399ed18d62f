package inventory

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Meta is the part of an object's metadata that is read. This package has its own small
// types, because the node's program includes it and must not link k8s.io/api.
type Meta struct {
	Namespace, Name     string
	Labels, Annotations map[string]string
	CreationTimestamp   string
	DeletionTimestamp   string
	OwnerReferences     []metav1.OwnerReference
}

// Controller is KIND/NAME of the object's controller, or empty.
func (m *Meta) Controller() string {
	for _, owner := range m.OwnerReferences {
		if owner.Controller != nil && *owner.Controller {
			return strings.ToLower(owner.Kind) + "/" + owner.Name
		}
	}
	return ""
}

// Pod is a pod, or a stand-in for the next pod of a workload.
type Pod struct {
	Metadata Meta
	Spec     PodSpec
	Status   struct {
		Phase      string
		Conditions Conditions
	}

	// Workload is KIND/NAME of its topmost controller, or else pod/NAME.
	Workload string `json:"-"`
	// StandIn is set if no such pod runs now. It is then named after its workload.
	StandIn bool `json:"-"`
}

// PodSpec is the part of a pod's spec that is read.
type PodSpec struct {
	ServiceAccountName string
	NodeName           string
	HostNetwork        bool
	Containers         []Container
	InitContainers     []Container
	Volumes            []Volume
	ImagePullSecrets   []struct{ Name string }
}

// Volume is the part of a volume that identifies a Key Vault driver.
type Volume struct {
	FlexVolume struct{ Options map[string]string }
	CSI        struct{ Driver string }
}

// Container is the part of a container that is read.
type Container struct {
	Name, Image     string
	Command, Args   []string
	SecurityContext struct{ Privileged bool }
	Env             []struct {
		Name, Value string
		ValueFrom   json.RawMessage
	}
}

// Conditions are the conditions of a pod or a Job.
type Conditions []struct{ Type, Status string }

// Has reports whether a condition, such as Ready, is true.
func (c Conditions) Has(condition string) bool {
	return slices.Contains(c, struct{ Type, Status string }{condition, "True"})
}

// Namespace is the pod's namespace.
func (p *Pod) Namespace() string { return p.Metadata.Namespace }

// Name is NAMESPACE/POD, or NAMESPACE/KIND/NAME for a stand-in.
func (p *Pod) Name() string { return p.Namespace() + "/" + p.Metadata.Name }

// ServiceAccount is the service account that the pod has, or would be given.
func (p *Pod) ServiceAccount() string { return cmp.Or(p.Spec.ServiceAccountName, "default") }

func (p *Pod) finished() bool { return p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed" }

// madeFrom reports whether the pod matches a template in all that decides its identity.
// The pod may have more labels and annotations, because controllers and webhooks add some.
func (p *Pod) madeFrom(template *Pod) bool {
	return p.ServiceAccount() == template.ServiceAccount() && p.Spec.HostNetwork == template.Spec.HostNetwork &&
		labels.ValidatedSetSelector(template.Metadata.Labels).Matches(labels.Set(p.Metadata.Labels)) &&
		labels.ValidatedSetSelector(template.Metadata.Annotations).Matches(labels.Set(p.Metadata.Annotations))
}
