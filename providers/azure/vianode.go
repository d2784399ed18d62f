package azure

import (
	"context"
	"crypto/subtle"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// maxCompared bounds the calls that comparedToken makes for one token.
const maxCompared = 8

// nodeToken gets a token for via: node, which must not reach an identity that the policy
// reserves for other pods. The request may select an identity by another kind of id than the
// policy uses, or by none, so the token's holder is checked as well as the request.
func (p *provider) nodeToken(ctx context.Context, access *providers.Access, key tokenKey) (*token, *providers.Refusal) {
	if p.reservationOf(&access.Grant, key.Selector.ids()) == reserved {
		return nil, reservedIdentity(access)
	}
	issued, refusal := p.Get(ctx, key, &access.Caller)
	if refusal != nil {
		return nil, refusal
	}
	switch p.reservationOf(&access.Grant, issued.holder) {
	case reserved:
		return nil, reservedIdentity(access)
	case possiblyReserved:
		// The token does not name its holder well enough. Only the default identity's token is
		// then compared, since with a selector the pod could be aiming at a reserved identity.
		if key.CompareWith = clientIDsToCompare(access.Grant.AzureReserved); key.CompareWith == "" || key.Selector.Kind != byDefault {
			return nil, providers.Refuse(providers.ReasonOtherIdentity, http.StatusBadRequest,
				"the token does not say whose it is, so it may be of an identity that is reserved for other pods").
				WithFix("select it by client_id, or name it in the rule by its clientId in place of via: node")
		}
		if issued, refusal = p.Get(ctx, key, &access.Caller); refusal != nil {
			return nil, refusal
		}
		if p.reservationOf(&access.Grant, issued.holder) == reserved {
			return nil, reservedIdentity(access)
		}
	}

	// via: node must not lift the limit on resources of another of the caller's identities.
	own := access.Grant.Azure
	for i := range own {
		if !allowsResource(&own[i], key.Resource) && reservationIn(own[i:i+1], &issued.holder) != unreserved {
			return nil, resourceNotAllowed(access, &own[i], key.Resource)
		}
	}
	return issued, nil
}

func reservedIdentity(access *providers.Access) *providers.Refusal {
	return providers.Refuse(providers.ReasonOtherIdentity, http.StatusBadRequest,
		"the node's identity that this request leads to is reserved for other pods, and via: node does not reach it").
		WithFix("select another with client_id, or name that identity in %s as well", access.DescribeRule())
}

// reservation says whether via: node may reach an identity.
type reservation uint8

const (
	reserved reservation = iota
	// possiblyReserved cannot be compared with some reserved identity, as when the policy
	// gives only a client id and the token only an object id.
	possiblyReserved
	unreserved
)

type reservationKey struct {
	// list and length stand for a grant's reserved identities, which never change.
	list   *providers.AzureIdentity
	length int
	ids    ids
}

func (p *provider) reservationOf(grant *providers.Grant, identity ids) reservation {
	list := grant.AzureReserved
	if len(list) == 0 {
		return unreserved
	}
	key := reservationKey{list: &list[0], length: len(list), ids: identity}
	result, ok := p.reservations.Get(key)
	if !ok {
		result = reservationIn(list, &identity)
		p.reservations.Add(key, result)
	}
	return result
}

func reservationIn(list []providers.AzureIdentity, identity *ids) reservation {
	result := unreserved
	for i := range list {
		others := idsOf(&list[i])
		switch shared, differs := others.compare(identity); {
		case shared:
			return reserved
		case differs == byDefault && others != (ids{}):
			result = possiblyReserved
		}
	}
	return result
}

// clientIDsToCompare is empty if there are too many identities, or if one has no client id.
func clientIDsToCompare(identities []providers.AzureIdentity) string {
	var clientIDs []string
	for i := range identities {
		if id := identities[i].ClientID; !slices.Contains(clientIDs, id) {
			if id == "" || len(clientIDs) == maxCompared {
				return ""
			}
			clientIDs = append(clientIDs, id)
		}
	}
	return strings.Join(clientIDs, " ")
}

// comparedToken gets the default identity's token, and names its holder if that is among
// key.CompareWith. Azure keeps one token for each identity and resource, so asking by the
// default identity's client id gives the very same token.
func (m *managedIdentities) comparedToken(ctx context.Context, key tokenKey) (rawToken, *providers.Refusal) {
	attached := map[string]rawToken{}
	for id := range strings.FieldsSeq(key.CompareWith) {
		other := tokenKey{source: source{Via: providers.ViaNode, Selector: selector{byClientID, id}}, Resource: key.Resource}
		switch got, refusal := m.token(ctx, other); {
		case refusal == nil:
			attached[id] = got
		case refusal.Reason != providers.ReasonCredentialRefused:
			return rawToken{}, refusal
		}
	}
	got, refusal := m.token(ctx, key)
	for id, other := range attached {
		if subtle.ConstantTimeCompare([]byte(got.value.Reveal()), []byte(other.value.Reveal())) == 1 {
			got.echoed[byClientID] = id
		}
	}
	return got, refusal
}
