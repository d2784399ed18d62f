package kube

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// bindingLabel is the pod label that aad-pod-identity's bindings select.
const bindingLabel = "aadpodidbinding"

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

// UnmarshalJSON never fails. The CRDs' schemas may allow anything, and one bad
// object must not spoil a list.
func (s *AzureSpec) UnmarshalJSON(data []byte) error {
	type plain AzureSpec
	if json.Unmarshal(data, (*plain)(s)) != nil {
		s.Type = -1 // no identity of this type is served
	}
	return nil
}

// selectBindings returns the bindings that select a value of bindingLabel, sorted by name.
func selectBindings(selector string, bindings, identities map[objectName]AzureSpec) []policy.AzureBinding {
	var selected []policy.AzureBinding
	for key, binding := range bindings {
		if binding.Selector == selector {
			identity, ok := identities[objectName{key.namespace, binding.AzureIdentity}]
			selected = append(selected, policy.AzureBinding{
				Name: key.name, Identity: binding.AzureIdentity, Missing: !ok,
				Type: identity.Type, ClientID: identity.ClientID, ResourceID: identity.ResourceID, TenantID: identity.TenantID,
			})
		}
	}
	slices.SortFunc(selected, func(a, b policy.AzureBinding) int { return cmp.Compare(a.Name, b.Name) })
	return selected
}
