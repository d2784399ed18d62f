package cache

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// Key holds every input of one call for credentials, in exported fields.
type Key[K any] interface {
	comparable
	// Names gives the identity and the resource, as CredentialStatus has them.
	Names() (identity, resource string)
	// Identities lists those whose callers may ask for this key.
	Identities() []K
}

// Granted returns a key for each of a caller's identities, with nothing in it
// that a request chooses, and the keys to fetch before the caller asks.
type Granted[K any] func(access *providers.Access) (identities, ahead []K)

// Store is a cache of credentials that knows which pods need them.
type Store[K Key[K], V any] struct {
	*Cache[K, V]
	granted   Granted[K]
	codec     Codec[K, V]
	onFailure func(providers.Caller, providers.CredentialStatus)

	mu   sync.Mutex
	pods map[K][]*providers.Access // by identity
	told map[K]map[report]bool     // for each key whose latest fetch failed
}

// report is what a pod is told only once.
type report struct {
	pod         string
	reason      providers.Reason
	stillServed bool
}

// NewStore makes a store. It sets the cache's WarmUp and OnHealth.
func NewStore[K Key[K], V any](cfg providers.Config, granted Granted[K], codec Codec[K, V], settings Config[K, V]) *Store[K, V] {
	s := &Store[K, V]{granted: granted, codec: codec, onFailure: cfg.OnFailure, told: map[K]map[report]bool{}}
	settings.WarmUp = cfg.WarmUp
	settings.OnHealth = func(key K) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.pods == nil && s.told[key] == nil {
			// Without Retain, nothing else would drop the keys that have left the cache.
			maps.DeleteFunc(s.told, func(old K, _ map[report]bool) bool { return s.State(old).Err == nil })
		}
		s.tell(key)
	}
	s.Cache = New(settings)
	return s
}

// Get returns a credential that the caller was granted.
func (s *Store[K, V]) Get(ctx context.Context, key K, caller *providers.Caller) (V, *providers.Refusal) {
	value, err := s.Cache.Get(ctx, key, caller)
	if err != nil {
		return value, refusalFor(key, err)
	}
	return value, nil
}

func refusalFor[K Key[K]](key K, err error) *providers.Refusal {
	identity, _ := key.Names()
	refusal := *upstream.Failure(err, providers.ReasonCredentialUnavailable, "credentials for "+identity)
	refusal.Identity = identity
	return &refusal
}

// Retain is Provider.Retain.
func (s *Store[K, V]) Retain(pods []*providers.Access) {
	byIdentity, keys := map[K][]*providers.Access{}, make([]K, 0, len(pods))
	for _, pod := range pods {
		identities, ahead := s.granted(pod)
		keys = append(keys, ahead...)
		for _, identity := range identities {
			byIdentity[identity] = append(byIdentity[identity], pod)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pods = byIdentity
	s.Cache.Retain(keys, func(key K) bool {
		return slices.ContainsFunc(key.Identities(), func(identity K) bool { return byIdentity[identity] != nil })
	})
	for key := range s.told {
		s.tell(key)
	}
}

// tell reports a key's failure to those of its pods that have not heard of it.
// A first fetch on demand is left out: its pod got the refusal, and could make
// up such keys without end.
func (s *Store[K, V]) tell(key K) {
	state, before := s.State(key), s.told[key]
	if s.onFailure == nil || state.Err == nil || !state.Retained && state.Fetched.IsZero() {
		delete(s.told, key)
		return
	}
	s.told[key] = map[report]bool{}
	status := s.status(key, state)
	for _, caller := range s.callersOf(key, state) {
		r := report{caller.UID + caller.String(), status.Failure.Reason, status.Cached}
		if !before[r] && !s.told[key][r] {
			s.onFailure(caller, status)
		}
		s.told[key][r] = true
	}
}

// callersOf lists a key's pods. Static callers are never declared, so the one
// that asked last stands for them.
func (s *Store[K, V]) callersOf(key K, state State) (callers []providers.Caller) {
	if s.pods == nil && state.Asker != nil {
		return []providers.Caller{*state.Asker}
	}
	for _, identity := range key.Identities() {
		for _, pod := range s.pods[identity] {
			callers = append(callers, pod.Caller)
		}
	}
	return callers
}

// Credentials is Provider.Credentials. An identity without any still gets a line.
func (s *Store[K, V]) Credentials(access *providers.Access) (statuses []providers.CredentialStatus) {
	identities, keys := s.granted(access)
	for _, identity := range identities {
		if slices.Contains(keys, identity) {
			continue
		}
		covers := func(key K) bool { return slices.Contains(key.Identities(), identity) }
		for _, key := range s.Keys() {
			if covers(key) && !slices.Contains(keys, key) {
				keys = append(keys, key)
			}
		}
		if !slices.ContainsFunc(keys, covers) {
			name, _ := identity.Names()
			statuses = append(statuses, providers.CredentialStatus{Identity: name, OnDemand: true})
		}
	}
	for _, key := range keys {
		statuses = append(statuses, s.status(key, s.State(key)))
	}
	slices.SortFunc(statuses, func(a, b providers.CredentialStatus) int {
		return cmp.Or(cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Resource, b.Resource), a.Fetched.Compare(b.Fetched))
	})
	return statuses
}

func (s *Store[K, V]) status(key K, state State) providers.CredentialStatus {
	status := providers.CredentialStatus{Cached: state.Cached, Fetched: state.Fetched, Expires: state.Expires, Renews: state.Renews, FailedAt: state.FailedAt}
	status.Identity, status.Resource = key.Names()
	if state.Err != nil {
		status.Failure = refusalFor(key, state.Err)
	}
	return status
}
