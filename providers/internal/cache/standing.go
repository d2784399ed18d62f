package cache

import (
	"cmp"
	"context"
	"errors"

	"github.com/imds-proxy/imds-proxy/internal/share"
	"github.com/imds-proxy/imds-proxy/providers"
)

// Remembering a failed key does not protect the cloud, because a pod can ask for a new resource each
// time. So these limits are for an identity, whatever the resource.
var (
	// trialLimit applies until the cloud has accepted the identity, and to every scarce key.
	trialLimit = share.Limit{InFlight: 2}
	// retryLimit applies once the cloud has refused the identity.
	retryLimit = share.Limit{PerSecond: 1}
)

// scarceLimit bounds all of a tenant's fetches of scarce keys; see Source.Scarce. It is one more than an
// identity may have, so that an identity whose calls hang does not hold up the tenant's others.
var scarceLimit = share.Limit{InFlight: trialLimit.InFlight + 1}

// maxStandings is above the number of identities on any node.
const maxStandings = 1024

// user is an identity as one tenant uses it. What a tenant asks for thus never limits another tenant
// that has the same identity.
type user[K comparable] struct {
	account
	identity K
}

// standing is what the cloud last said of an identity.
type standing[K comparable] struct {
	accepted bool
	// refusedKey is the latest key that was refused. refusal is set once two different keys were refused
	// in a row, since a single refusal may be about the resource.
	refusedKey *K
	refusal    *providers.Refusal
}

// admit waits until the standing of a key's identity allows a fetch. While a request is already waiting
// to try a refused identity again, other requests get the latest refusal.
func (s *Store[K, V]) admit(ctx context.Context, key K, from account) (release func(), err error) {
	who := user[K]{account{tenant: from.tenant}, key.Identities()[0]}
	scarce := s.source.Scarce != nil && s.source.Scarce(key)
	if known, _ := s.standings.Get(who); known.accepted && !scarce || who.identity == key {
		return func() {}, nil
	}
	if release, err = s.trials.Take(ctx, user[K]{from, who.identity}); err != nil {
		return nil, ErrPending
	}
	if known, _ := s.standings.Get(who); known.refusal != nil {
		// The rate is for the identity's name, so that it covers all the service accounts that are refused.
		name, _ := key.Names()
		if retry := s.retries.Rate(user[string]{who.account, name}); !from.background && retry.Tokens() < 0 || retry.Wait(ctx) != nil {
			return both(release, nil, known.refusal)
		}
	}
	if !scarce {
		return release, nil
	}
	releaseScarce, err := s.scarce.Take(ctx, from)
	if err != nil {
		err = ErrTenantOverShare
	}
	return both(release, releaseScarce, err)
}

// noteStanding records what the outcome of a fetch says of the key's identity.
func (s *Store[K, V]) noteStanding(tenant string, key K, err error) {
	who := user[K]{account{tenant: tenant}, key.Identities()[0]}
	refusal, _ := errors.AsType[*providers.Refusal](err)
	switch {
	case who.identity == key:
	case err == nil:
		s.standings.Add(who, standing[K]{accepted: true})
	case refusal != nil && refusal.Reason == providers.ReasonCredentialRefused && refusal.Fix != s.source.ResourceFix:
		s.standingsMu.Lock()
		defer s.standingsMu.Unlock()
		known, _ := s.standings.Get(who)
		if known.refusal == nil && *cmp.Or(known.refusedKey, &key) == key {
			refusal = nil
		}
		s.standings.Add(who, standing[K]{refusedKey: &key, refusal: refusal})
	}
}
