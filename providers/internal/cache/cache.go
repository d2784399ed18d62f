// Package cache keeps what the cloud answered, so that the cloud sees a trickle:
// one fetch in flight a key, renewed ahead of expiry, and served through an
// outage until it expires and never after.
package cache

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// Errors of the cache's own; any other is the one that Fetch returned.
var (
	ErrPending = errors.New("the answer has not arrived yet")
	ErrExpired = errors.New("the answer had already expired when it arrived; check the node's clock")
)

// Item is a fetched value with its lifetime.
type Item[V any] struct {
	Value V
	// Expires is when the value stops being served. Zero: never.
	Expires time.Time
	// Renews is when to fetch a successor, if the value is retained or in use;
	// see HalfLife. Zero: only once it has expired and is asked for.
	Renews time.Time
}

// Config holds a cache's settings. Only Fetch is required.
type Config[K comparable, V any] struct {
	// Fetch gets nothing but the key, so that the key holds every input of the
	// call. It runs detached from any client. An error that wraps a
	// *providers.Refusal with RetryAfter holds off the next attempt that long.
	Fetch func(ctx context.Context, key K) (Item[V], error)
	// Timeout bounds one Fetch. Default: 15 s.
	Timeout time.Duration
	// Wait bounds how long Get holds a caller. Default: Timeout.
	Wait time.Duration
	// FailureTTL is how long a first failure is remembered. Default: 2 s.
	FailureTTL time.Duration
	// TransientTTL bounds that memory, which grows with each failure, for all but
	// ReasonCredentialRefused. Default: four times FailureTTL, as for that reason.
	TransientTTL time.Duration
	// Size bounds the entries that callers asked for and are not retained. Default: 4096.
	Size int
	// PerCaller bounds the entries that only one caller has asked for: past it
	// the caller evicts its own, not its neighbours'. Default: 128.
	PerCaller int
	// CallerRate and CallerBurst bound the fetches that one caller may cause a
	// second. Keep them under the upstream's limits. Default: no bound.
	CallerRate  rate.Limit
	CallerBurst int
	// CallerInFlight bounds the fetches that one caller has in flight, so that it
	// cannot fill the queue of a slow upstream. Default: no bound.
	CallerInFlight int
	// WarmUp spreads the fetches of the first Retain; pass providers.Config's.
	WarmUp time.Duration
	// OnHealth, if set, hears that a key's fetch failed, or worked after a failure.
	OnHealth func(key K)
}

// Cache is a bounded refresh-ahead cache.
type Cache[K comparable, V any] struct {
	cfg          Config[K, V]
	life         context.Context // ends the fetches at Close
	end          context.CancelFunc
	flights      sync.WaitGroup
	ownerFlights upstream.Semaphore[ownerID]

	mu        sync.Mutex // guards what follows, and every entry
	retained  map[K]*entry[K, V]
	recent    *simplelru.LRU[K, *entry[K, V]]
	lingering *simplelru.LRU[K, *entry[K, V]]
	owners    *simplelru.LRU[ownerID, *owner[K]]
	// declarations counts the calls of Retain, and needed is the latest one's.
	declarations int
	needed       func(K) bool
}

// New makes a cache.
func New[K comparable, V any](cfg Config[K, V]) *Cache[K, V] {
	cfg.Timeout = cmp.Or(cfg.Timeout, 15*time.Second)
	cfg.Wait = cmp.Or(cfg.Wait, cfg.Timeout)
	cfg.FailureTTL = cmp.Or(cfg.FailureTTL, 2*time.Second)
	cfg.Size = cmp.Or(cfg.Size, 4096)
	cfg.PerCaller = cmp.Or(cfg.PerCaller, 128)

	c := &Cache[K, V]{cfg: cfg, ownerFlights: upstream.Semaphore[ownerID]{Slots: cfg.CallerInFlight}}
	c.life, c.end = context.WithCancel(context.Background())
	evicted := func(_ K, e *entry[K, V]) { e.drop() }
	c.retained, c.recent, c.lingering = map[K]*entry[K, V]{}, newLRU(cfg.Size, evicted), newLRU(maxLingering, evicted)
	c.owners = newLRU[ownerID, *owner[K]](maxOwners, nil)
	return c
}

// Close stops all renewal, and waits for the fetches.
func (c *Cache[K, V]) Close() {
	c.mu.Lock()
	c.end()
	for _, e := range c.entries() {
		c.remove(e)
	}
	c.mu.Unlock()
	c.flights.Wait()
}

// Get returns the key's value, and fetches it if none is at hand. The caller
// must already be authorised. asker is the pod that the fetch is charged to, or
// nil for the proxy itself. A hit does not allocate.
func (c *Cache[K, V]) Get(ctx context.Context, key K, asker *providers.Caller) (V, error) {
	now := time.Now()
	c.mu.Lock()
	if e := c.use(key, asker); e != nil && e.valid(now) && !e.neglected(now) {
		value := e.value
		c.mu.Unlock()
		return value, nil
	}
	c.mu.Unlock()
	return c.miss(ctx, key, asker)
}

// peek finds an entry, or returns nil. The lock is held.
func (c *Cache[K, V]) peek(key K) *entry[K, V] {
	e := c.retained[key]
	if e == nil {
		e, _ = c.recent.Peek(key)
	}
	if e == nil {
		e, _ = c.lingering.Peek(key)
	}
	return e
}

// entries lists every entry, the least valued first. The lock is held.
func (c *Cache[K, V]) entries() []*entry[K, V] {
	return slices.AppendSeq(append(c.lingering.Values(), c.recent.Values()...), maps.Values(c.retained))
}

// use finds an entry and notes who asked for it.
func (c *Cache[K, V]) use(key K, asker *providers.Caller) *entry[K, V] {
	e := c.retained[key]
	if e == nil {
		e, _ = c.recent.Get(key)
	}
	if e == nil {
		if e, _ = c.lingering.Peek(key); e == nil {
			return nil
		}
		// Its pod has asked before it was declared.
		if c.move(e, recent, time.Now()); e.place == nowhere {
			return nil // it had just expired
		}
	}
	e.used, e.asker = true, asker
	if e.owner != nil && e.owner.id != idOf(asker) {
		e.disown()
	}
	if e.dormant {
		e.dormant = false
		c.schedule(e, time.Now())
	}
	return e
}

func newLRU[K comparable, V any](size int, evicted simplelru.EvictCallback[K, V]) *simplelru.LRU[K, V] {
	lru, _ := simplelru.NewLRU(size, evicted) // fails only on a size under one
	return lru
}
