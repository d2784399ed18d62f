package migrate

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// access is the identity that a pod gets. The zero value is none.
type access struct {
	node bool
	// role is as the pod's author wrote it, and arn is complete.
	role, arn  string
	externalID string
	azure      []policy.Azure
	// session is the pod's own name for its STS session, which no rule can give.
	session string
	// lost is what the pod has today that imds-proxy has no way to give.
	lost []string
}

func accessOf(grant providers.Grant) access {
	var a access
	if role := grant.AWS; role != nil {
		a = access{node: role.Via == providers.ViaNode, arn: role.Role, externalID: role.ExternalID}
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

func (a access) none() bool { return !a.node && a.arn == "" && len(a.azure) == 0 }

func (a access) same(b access) bool { return a.String() == b.String() && a.externalID == b.externalID }

func (a access) String() string {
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

// rule returns a rule, without name and match, that gives this access.
func (a access) rule(cloud providers.CloudName) policy.Rule {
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
