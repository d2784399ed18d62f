package cache

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// Key holds every input of one call for a credential. Its fields are exported,
// because a snapshot holds keys as JSON.
type Key[K any] interface {
	comparable
	// Names returns the identity and the resource, as CredentialStatus has them.
	Names() (identity, resource string)
	// Identities lists the identities whose callers may ask for this key.
	Identities() []K
}

// Credential is a value in a store. A snapshot has its exported fields as JSON.
type Credential[K any] interface {
	comparable
	// Prepare checks a credential that was fetched or restored, and makes it ready to
	// be served. It returns when the credential expires, and when to renew it.
	Prepare(key K) (expires, renews time.Time, err error)
}

// Source is the part of a store that differs between the clouds.
type Source[K, V any] struct {
	// Granted returns a caller's identities, and the keys to prefetch for it. An identity
	// is a key without the parts that a request chooses, such as Azure's resource.
	Granted func(access *providers.Access) (identities, prefetch []K)
	Fetch   func(ctx context.Context, key K) (V, error)
	// Settings starts with the store's name and the version of its credentials' JSON.
	// The rest is every input of a fetch that is not in the key. A credential is
	// restored only if all of these are the same in both processes.
	Settings []string
}

// Store is a cache of credentials that knows which pods need them. A provider
// embeds it for Retain, Credentials, Forget, Snapshot and Restore.
type Store[K Key[K], V Credential[K]] struct {
	*Cache[K, V]
	source    Source[K, V]
	onFailure func(providers.Caller, providers.CredentialStatus)

	podsMu sync.Mutex // protects the fields below, and is taken before the cache's lock
	// pods lists each identity's pods. It is nil on a node with static callers.
	pods map[K][]*providers.Access
	// reported holds the reports that were made for each key whose latest fetch failed.
	reported map[K]map[report]bool
}

// report identifies a failure that was reported to a pod, so that the pod is told only once.
type report struct {
	pod         string
	reason      providers.Reason
	stillServed bool
}

// NewStore makes a store.
func NewStore[K Key[K], V Credential[K]](cfg providers.Config, source Source[K, V], limits Config) *Store[K, V] {
	s := &Store[K, V]{source: source, onFailure: cfg.OnFailure, reported: map[K]map[report]bool{}}
	limits.prefetchSpread = cfg.PrefetchSpread
	s.Cache = New(s.fetchCredential, limits)
	s.onHealth = s.healthChanged
	return s
}

func (s *Store[K, V]) fetchCredential(ctx context.Context, key K) (item Item[V], err error) {
	if item.Value, err = s.source.Fetch(ctx, key); err == nil {
		item.Expires, item.Renews, err = item.Value.Prepare(key)
	}
	return item, err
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
	refusal := upstream.Failure(err, "credentials for "+identity)
	refusal.Identity = identity
	if refusal.Reason == providers.ReasonUpstreamUnavailable {
		refusal.Reason = providers.ReasonCredentialUnavailable
	}
	return refusal
}

// Retain implements providers.Provider.
func (s *Store[K, V]) Retain(pods []*providers.Access) {
	byIdentity, keys := map[K][]*providers.Access{}, make([]K, 0, len(pods))
	for _, pod := range pods {
		identities, prefetch := s.source.Granted(pod)
		keys = append(keys, prefetch...)
		for _, identity := range identities {
			byIdentity[identity] = append(byIdentity[identity], pod)
		}
	}
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	s.pods = byIdentity
	s.Cache.Retain(keys, func(key K) bool {
		return slices.ContainsFunc(key.Identities(), func(identity K) bool { return byIdentity[identity] != nil })
	})
	for key := range s.reported {
		s.reportFailure(key)
	}
}

func (s *Store[K, V]) healthChanged(key K) {
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	if s.pods == nil && s.reported[key] == nil {
		// With static callers, no Retain prunes the keys that have left the cache.
		maps.DeleteFunc(s.reported, func(old K, _ map[report]bool) bool { return s.State(old).Err == nil })
	}
	s.reportFailure(key)
}

// reportFailure reports a key's failure to each of its pods that has not been told.
// It skips a first fetch on demand, because that pod got the refusal as its reply,
// and could make up any number of keys. s.podsMu must be held.
func (s *Store[K, V]) reportFailure(key K) {
	state, before := s.State(key), s.reported[key]
	if s.onFailure == nil || state.Err == nil || !state.Retained && state.Fetched.IsZero() {
		delete(s.reported, key)
		return
	}
	s.reported[key] = map[report]bool{}
	status := statusOf(key, state)
	for _, caller := range s.callersOf(key, state) {
		r := report{caller.UID + caller.String(), status.Failure.Reason, status.Cached}
		if !before[r] && !s.reported[key][r] {
			s.onFailure(caller, status)
		}
		s.reported[key][r] = true
	}
}

// callersOf lists a key's pods. Static callers are never declared, so the last static caller to ask
// stands for all of them.
func (s *Store[K, V]) callersOf(key K, state State) (callers []providers.Caller) {
	if s.pods == nil && state.LastCaller != nil {
		return []providers.Caller{*state.LastCaller}
	}
	for _, identity := range key.Identities() {
		for _, pod := range s.pods[identity] {
			callers = append(callers, pod.Caller)
		}
	}
	return callers
}

// Credentials implements providers.Provider. An identity with no credential is listed too.
func (s *Store[K, V]) Credentials(access *providers.Access) (statuses []providers.CredentialStatus) {
	identities, keys := s.source.Granted(access)
	for _, identity := range identities {
		if slices.Contains(keys, identity) {
			continue // a request chooses nothing, so this is the identity's only key
		}
		belongs := func(key K) bool { return slices.Contains(key.Identities(), identity) }
		for _, key := range s.Keys() {
			if belongs(key) && !slices.Contains(keys, key) {
				keys = append(keys, key)
			}
		}
		if !slices.ContainsFunc(keys, belongs) {
			name, _ := identity.Names()
			statuses = append(statuses, providers.CredentialStatus{Identity: name, OnDemand: true})
		}
	}
	for _, key := range keys {
		statuses = append(statuses, statusOf(key, s.State(key)))
	}
	slices.SortFunc(statuses, func(a, b providers.CredentialStatus) int {
		return cmp.Or(cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Resource, b.Resource), a.Fetched.Compare(b.Fetched))
	})
	return statuses
}

func statusOf[K Key[K]](key K, state State) providers.CredentialStatus {
	status := state.CredentialStatus
	status.Identity, status.Resource = key.Names()
	if state.Err != nil {
		status.Failure = refusalFor(key, state.Err)
	}
	return status
}

// Forget implements providers.Provider. It ignores case, as every cloud does.
func (s *Store[K, V]) Forget(identity string) int {
	return s.Drop(func(key K) bool {
		name, _ := key.Names()
		return strings.HasSuffix("/"+strings.ToLower(name), "/"+strings.ToLower(identity))
	})
}
