package migrate

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// An oldTool describes what kube2iam, kiam or aad-pod-identity does in this cluster.
type oldTool struct {
	// components starts with the agent, which runs on every node.
	components []*component
	// env makes imds-proxy read the tool's annotations.
	env policy.Env
	// today returns the identity that the tool gives a pod.
	today func(*pod) podIdentity
	// consent returns a namespace annotation that also allows these roles. It is nil, or
	// returns false, if the old tool would allow more than those roles once it read the annotation.
	consent func(namespace string, roles []podIdentity) (key, value string, ok bool)
	// exceptions are the first rules of the new policy.
	exceptions []policy.Rule
	// fallback is the identity of a pod that names none. The last rule gives it.
	fallback podIdentity
	// allowPaths are the sensitive paths that the tool lets every pod read.
	allowPaths []string
}

// podIdentity is the identity that a pod gets. The zero value is none.
type podIdentity struct {
	node bool
	// role is the name or ARN that the pod's author wrote. arn is always the whole ARN.
	role, arn  string
	externalID string
	azure      []policy.Azure
	// session is the pod's own name for its STS session, which no rule can give.
	session string
	// lost describes anything that the pod has today and imds-proxy cannot give.
	lost []string
}

func identityOf(grant providers.Grant) podIdentity {
	var a podIdentity
	if role := grant.AWS; role != nil {
		a = podIdentity{node: role.Via == providers.ViaNode, arn: role.Role, externalID: role.ExternalID}
	}
	for _, identity := range grant.Azure {
		if identity.Via == providers.ViaNode {
			a.node = true
		} else {
			a.azure = append(a.azure, policy.Azure{ClientID: identity.ClientID})
		}
	}
	return a
}

func (a podIdentity) none() bool { return !a.node && a.arn == "" && len(a.azure) == 0 }

func (a podIdentity) same(b podIdentity) bool {
	return a.String() == b.String() && a.externalID == b.externalID
}

func (a podIdentity) String() string {
	var ids []string
	for _, identity := range a.azure {
		ids = append(ids, identity.ClientID)
	}
	slices.Sort(ids)
	switch {
	case a.node:
		return "the node's identity"
	case a.arn != "" && a.externalID != "":
		return "role " + a.arn + " with an external id"
	case a.arn != "":
		return "role " + a.arn
	case len(ids) > 0:
		return "client id " + strings.Join(ids, ", ")
	}
	return "no identity"
}

// rule returns a rule, without a name or a match, that gives this identity.
func (a podIdentity) rule(cloud providers.CloudName) policy.Rule {
	switch {
	case a.node && cloud == providers.AWS:
		return policy.Rule{AWS: &policy.AWS{Via: providers.ViaNode}}
	case a.node:
		return policy.Rule{Azure: []policy.Azure{{Via: providers.ViaNode}}}
	case a.arn != "":
		return policy.Rule{AWS: &policy.AWS{Role: a.role, ExternalID: a.externalID}}
	}
	return policy.Rule{Azure: a.azure}
}
