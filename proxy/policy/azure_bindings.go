package policy

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// The label of aad-pod-identity, and its source.
const (
	LabelBinding = "aadpodidbinding"

	AADPodIdentity Sources = 1 << 4
)

// maxBoundIdentities bounds what one pod's bindings can make the node hold.
const maxBoundIdentities = 64

// readBindings reads the bindings of aad-pod-identity. One that cannot be
// served is left out, and is the refusal if none can.
func readBindings(c *candidate, pod *Pod, _ Env) *providers.Refusal {
	var served, leftOut []string
	var first *providers.Refusal
	for _, binding := range pod.AzureBindings {
		identity, refusal := BoundIdentity(binding)
		switch {
		case refusal != nil:
			leftOut, first = append(leftOut, quote(binding.Name)), cmp.Or(first, refusal)
		case !slices.Contains(c.identities, Identity{identity.Via, identity.ClientID}):
			served = append(served, quote(binding.Name))
			c.addAzure(identity)
		}
		if len(served) > maxBoundIdentities {
			return badBinding("more than the limit of %d identities are bound to the pod", maxBoundIdentities).
				WithFix("give its bindings different selectors")
		}
	}
	if len(served) == 0 {
		label := pod.Labels[LabelBinding]
		return cmp.Or(first, noConsent("no AzureIdentityBinding in namespace %s has the selector %s of the pod's %s label; bindings in other namespaces do not count",
			quote(pod.Namespace), quote(label), LabelBinding).
			WithFix("create the binding and its AzureIdentity in this namespace, or add a rule with match: {namespaces: [%s], podLabels: %s} and azure: [{clientId: CLIENT_ID}] to the policy",
				quote(pod.Namespace), quote(LabelBinding+"="+label)))
	}
	c.source += ", by the bindings " + shortList(served)
	if len(leftOut) > 0 {
		c.source += fmt.Sprintf(" (%s cannot be served)", shortList(leftOut))
	}
	return nil
}

// BoundIdentity returns the identity that a binding gives, or why it gives none.
func BoundIdentity(binding AzureBinding) (providers.AzureIdentity, *providers.Refusal) {
	var none providers.AzureIdentity
	name := quote(binding.Identity)
	switch {
	case binding.Missing:
		return none, badBinding("AzureIdentityBinding %s names the AzureIdentity %s, which is not in its namespace", quote(binding.Name), name).
			WithFix("create that AzureIdentity there, or correct the binding")
	case binding.Type != 0:
		return none, badBinding("AzureIdentity %s is of type %d, and only managed identities (type 0) are served", name, binding.Type).
			WithFix("give the service principal a federated credential, and name it in the service account's annotation %s or in a rule with via: federated", annotationClientID)
	}
	identity := providers.AzureIdentity{Via: providers.ViaManagedIdentity}
	var err error
	if identity.ClientID, err = normalizeGUID(strings.TrimSpace(binding.ClientID)); err != nil {
		return none, badBinding("the clientID of AzureIdentity %s: %s %v", name, quote(binding.ClientID), err).WithFix("correct that AzureIdentity")
	}
	if binding.ResourceID != "" {
		if identity.ResourceID, err = normalizeResourceID(strings.TrimSpace(binding.ResourceID)); err != nil {
			return none, badBinding("the resourceID of AzureIdentity %s: %s %v", name, quote(binding.ResourceID), err).WithFix("correct that AzureIdentity")
		}
	}
	return identity, nil
}

func badBinding(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonBadAnnotation, http.StatusNotFound, format, args...)
}
