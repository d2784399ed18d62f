package azure

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// selectorKind is the kind of id by which a request names an identity.
type selectorKind uint8

const (
	byDefault selectorKind = iota
	byClientID
	byObjectID
	byResourceID
	selectorKinds
)

// String is the query parameter, as the service spells it.
func (k selectorKind) String() string {
	return [selectorKinds]string{"", "client_id", "object_id", "msi_res_id"}[k]
}

// policyKey is the key that gives this kind of id in a rule.
func (k selectorKind) policyKey() string {
	return [selectorKinds]string{"", "clientId", "objectId", "resourceId"}[k]
}

// selector names an identity by one id. The zero value names the default identity.
type selector struct {
	Kind selectorKind
	ID   string
}

// ids holds the known ids of an identity, by kind. The element at byDefault is unused.
type ids [selectorKinds]string

func idsOf(identity *providers.AzureIdentity) ids {
	return ids{byClientID: identity.ClientID, byObjectID: identity.ObjectID, byResourceID: identity.ResourceID}
}

func (s selector) ids() (named ids) {
	named[s.Kind] = s.ID
	return named
}

// best returns the selector to send upstream. It prefers the client id, and then the object id.
func (a *ids) best() selector {
	for kind := byClientID; kind < selectorKinds; kind++ {
		if a[kind] != "" {
			return selector{kind, a[kind]}
		}
	}
	return selector{}
}

// compare reports whether some kind of id is equal on both sides. It also returns the first kind
// that differs, or byDefault if none does. If no kind is equal and none differs, the two sides have
// no kind of id in common.
func (a *ids) compare(b *ids) (shared bool, differs selectorKind) {
	for kind := selectorKinds - 1; kind > byDefault; kind-- {
		switch {
		case a[kind] == "" || b[kind] == "":
		case strings.EqualFold(a[kind], b[kind]):
			shared = true
		default:
			differs = kind
		}
	}
	return shared, differs
}

// choose picks the caller's identity that a request selects.
func choose(access *providers.Access, asked selector) (*providers.AzureIdentity, *providers.Refusal) {
	own := access.Grant.Azure
	if len(own) == 0 {
		if access.Grant.NoIdentity != nil {
			return nil, access.Grant.NoIdentity
		}
		return nil, providers.Refuse(providers.ReasonNoIdentity, http.StatusBadRequest, "%s has no Azure identity", access.Caller).
			WithFix("add azure: [{clientId: CLIENT_ID}] to %s", access.DescribeRule())
	}
	if asked.Kind == byDefault {
		return &own[0], nil
	}
	var viaNode *providers.AzureIdentity
	for i := range own {
		names := idsOf(&own[i])
		if strings.EqualFold(names[asked.Kind], asked.ID) {
			return &own[i], nil
		}
		if own[i].Via == providers.ViaNode && names == (ids{}) && viaNode == nil {
			viaNode = &own[i]
		}
	}
	if viaNode == nil {
		return nil, otherIdentity(access, asked)
	}
	return viaNode, nil
}

func otherIdentity(access *providers.Access, asked selector) *providers.Refusal {
	var own []string
	unnamed := false
	for i := range min(len(access.Grant.Azure), maxNamed+1) {
		names := idsOf(&access.Grant.Azure[i])
		own = append(own, names.best().ID)
		unnamed = unnamed || names[asked.Kind] == ""
	}
	refusal := providers.Refuse(providers.ReasonOtherIdentity, http.StatusBadRequest,
		"Identity not found: %s has no identity with the %s %q, only %s", access.Caller, asked.Kind, providers.Clip(asked.ID), nameSome(own))
	if unnamed {
		return refusal.WithFix("select by client_id or not at all, or give the identity its %s in %s", asked.Kind.policyKey(), access.DescribeRule())
	}
	return refusal.WithFix("select one of those (SDKs take it from AZURE_CLIENT_ID), or add the identity to %s", access.DescribeRule())
}

// maxNamed bounds a list in a refusal, since a rule's lists can be very long.
const maxNamed = 16

func nameSome(names []string) string {
	if len(names) > maxNamed {
		return strings.Join(names[:maxNamed], ", ") + " and more"
	}
	return strings.Join(names, ", ")
}

// allowsResource reports whether an identity may have tokens for a resource.
// Clients disagree on its case and on a slash at its end.
func allowsResource(identity *providers.AzureIdentity, resource string) bool {
	for _, listed := range identity.Resources {
		if strings.EqualFold(strings.TrimSuffix(listed, "/"), strings.TrimSuffix(resource, "/")) {
			return true
		}
	}
	return len(identity.Resources) == 0
}

func resourceNotAllowed(access *providers.Access, identity *providers.AzureIdentity, resource string) *providers.Refusal {
	refusal := providers.Refuse(providers.ReasonResourceNotAllowed, http.StatusBadRequest,
		"%s may not have tokens for %q, only for %s", access.Caller, providers.Clip(resource), nameSome(identity.Resources)).
		WithFix("add it to resources in %s", access.DescribeRule())
	refusal.Identity = cmp.Or(identity.ClientID, string(identity.Via))
	return refusal
}

// checkHolder refuses a token that belongs to another identity than the granted identity.
// Callers share cached tokens, so it runs for each request.
func checkHolder(access *providers.Access, granted *providers.AzureIdentity, holder *ids) *providers.Refusal {
	names := idsOf(granted)
	if _, kind := names.compare(holder); kind != byDefault {
		return upstream.Refused("Azure returned a token of another identity than %s was granted: its %s is not %q", access.Caller, kind.policyKey(), names[kind]).
			WithFix("make the ids in the rule name one identity; az identity show prints its clientId, principalId (the objectId) and id")
	}
	return nil
}
