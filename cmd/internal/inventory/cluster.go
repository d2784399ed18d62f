package inventory

import (
	"context"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// Cluster holds what the nodes would decide on.
type Cluster struct {
	// Pods are the unfinished ones, with stand-ins for workloads that have no pod
	// of their present template just now.
	Pods []*Pod
	// DaemonSets holds the template of each.
	DaemonSets []*Pod
	Namespaces map[string]kube.Meta
	// Bindings are in the order of their names.
	Bindings []Binding

	// serviceAccounts holds annotations, by NAMESPACE/NAME.
	serviceAccounts map[string]map[string]string
}

// Binding is an AzureIdentityBinding, with the identity that it names.
type Binding struct {
	policy.AzureBinding
	Namespace, Selector string
	// Namespaced is set if the identity confines itself to its namespace.
	Namespaced bool
}

// Read lists the namespaces and workloads. A failure is left in r.
func Read(ctx context.Context, r *Reader) *Cluster {
	c := &Cluster{Namespaces: map[string]kube.Meta{}}
	for _, namespace := range List[kube.Object](ctx, r, "/api/v1/namespaces", Required) {
		c.Namespaces[namespace.Metadata.Name] = namespace.Metadata
	}
	c.readWorkloads(ctx, r, List[*Pod](ctx, r, "/api/v1/pods", Required))
	return c
}

// ReadServiceAccounts adds the annotations of service accounts.
func (c *Cluster) ReadServiceAccounts(ctx context.Context, r *Reader) {
	c.serviceAccounts = map[string]map[string]string{}
	for _, account := range List[kube.Object](ctx, r, "/api/v1/serviceaccounts", Required) {
		c.serviceAccounts[account.Metadata.Namespace+"/"+account.Metadata.Name] = account.Metadata.Annotations
	}
}

// AADPodIdentityGroup is the path of aad-pod-identity's kinds.
const AADPodIdentityGroup = "/apis/aadpodidentity.k8s.io/v1/"

// ReadBindings adds aad-pod-identity's bindings.
func (c *Cluster) ReadBindings(ctx context.Context, r *Reader) {
	type object struct {
		kube.Object
		Spec kube.AzureSpec
	}
	identities := map[string]object{}
	for _, id := range List[object](ctx, r, AADPodIdentityGroup+"azureidentities", Required) {
		identities[id.Metadata.Namespace+"/"+id.Metadata.Name] = id
	}
	for _, b := range List[object](ctx, r, AADPodIdentityGroup+"azureidentitybindings", Required) {
		id, found := identities[b.Metadata.Namespace+"/"+b.Spec.AzureIdentity]
		c.Bindings = append(c.Bindings, Binding{
			AzureBinding: policy.AzureBinding{
				Name: b.Metadata.Name, Identity: b.Spec.AzureIdentity, Missing: !found,
				Type: id.Spec.Type, ClientID: id.Spec.ClientID, ResourceID: id.Spec.ResourceID, TenantID: id.Spec.TenantID,
			},
			Namespace: b.Metadata.Namespace, Selector: b.Spec.Selector,
			Namespaced: id.Metadata.Annotations["aadpodidentity.k8s.io/Behavior"] == "namespaced",
		})
	}
	slices.SortStableFunc(c.Bindings, func(a, b Binding) int { return strings.Compare(a.Name, b.Name) })
}

// Caller is a pod as its node's proxy would see it.
func (c *Cluster) Caller(p *Pod) policy.Caller {
	namespace := c.Namespaces[p.Namespace()]
	seen := &policy.Pod{
		Namespace: p.Namespace(), Name: p.Metadata.Name, ServiceAccount: p.ServiceAccount(), HostNetwork: p.Spec.HostNetwork,
		Labels: p.Metadata.Labels, NamespaceLabels: namespace.Labels,
		Annotations: p.Metadata.Annotations, NamespaceAnnotations: namespace.Annotations,
		ServiceAccountAnnotations: c.serviceAccounts[p.Namespace()+"/"+p.ServiceAccount()],
	}
	if label := p.Metadata.Labels[policy.LabelBinding]; label != "" {
		for _, b := range c.Bindings {
			if b.Namespace == p.Namespace() && b.Selector == label {
				seen.AzureBindings = append(seen.AzureBindings, b.AzureBinding)
			}
		}
	}
	for _, container := range p.Spec.Containers {
		for _, variable := range container.Env {
			if policy.IsTokenVariable(variable.Name) {
				seen.TokenVariables = append(seen.TokenVariables, variable.Name)
			}
		}
	}
	return policy.Caller{Pod: seen}
}
