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
	// consent returns a namespace annotation that also allows these roles. The old tool reads that
	// annotation too. So consent is nil, or returns false, if no value is safe for both the old tool
	// and imds-proxy.
	consent func(namespace string, roles []podIdentity) (key, value string, ok bool)
	// exceptions are the first rules of the new policy.
	exceptions []policy.Rule
	// fallback is the identity of a pod that names none. The last rule gives it.
	fallback podIdentity
	// allowPaths are the sensitive paths that the tool lets every pod read.
	allowPaths []string
}

// excepts reports whether one of the exceptions matches the pod.
func (t *oldTool) excepts(p *pod) bool {
	return slices.ContainsFunc(t.exceptions, func(r policy.Rule) bool { return len(matched(r.Match, p)) > 0 })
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
	var id podIdentity
	if role := grant.AWS; role != nil {
		id = podIdentity{node: role.Via == providers.ViaNode, arn: role.Role, externalID: role.ExternalID}
	}
	for _, identity := range grant.Azure {
		if identity.Via == providers.ViaNode {
			id.node = true
		} else {
			id.azure = append(id.azure, policy.Azure{ClientID: identity.ClientID})
		}
	}
	return id
}

func (id podIdentity) none() bool { return !id.node && id.arn == "" && len(id.azure) == 0 }

func (id podIdentity) same(other podIdentity) bool {
	return id.String() == other.String() && id.externalID == other.externalID
}

func (id podIdentity) String() string {
	var clientIDs []string
	for _, identity := range id.azure {
		clientIDs = append(clientIDs, identity.ClientID)
	}
	slices.Sort(clientIDs)
	switch {
	case id.node:
		return "the node's identity"
	case id.arn != "" && id.externalID != "":
		return "role " + id.arn + " with an external id"
	case id.arn != "":
		return "role " + id.arn
	case len(clientIDs) > 0:
		return "client id " + strings.Join(clientIDs, ", ")
	}
	return "no identity"
}

// rule returns a rule, without a name or a match, that gives this identity.
func (id podIdentity) rule(cloud providers.CloudName) policy.Rule {
	switch {
	case id.node && cloud == providers.AWS:
		return policy.Rule{AWS: &policy.AWS{Via: providers.ViaNode}}
	case id.node:
		return policy.Rule{Azure: []policy.Azure{{Via: providers.ViaNode}}}
	case id.arn != "":
		return policy.Rule{AWS: &policy.AWS{Role: id.role, ExternalID: id.externalID}}
	}
	return policy.Rule{Azure: id.azure}
}
