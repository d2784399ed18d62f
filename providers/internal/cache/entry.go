package cache

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// UnusedTTL is how long a value outlives its last pod: long enough for the
	// next run of a job, or to undo a mistake in the policy.
	UnusedTTL = 5 * time.Minute
	// maxOrphaned is more than the number of pods on any node.
	maxOrphaned = 1024

	// overdueAfter is how long after its renewal time a value still counts as fresh.
	overdueAfter = time.Minute
	// minRenewalInterval prevents a busy loop when the upstream keeps returning a
	// value that is about to expire.
	minRenewalInterval = 500 * time.Millisecond
	maxRenewalDelay    = 2 * time.Minute
	// maxRetryAfter keeps one absurd header from ending an identity's renewal.
	maxRetryAfter = 5 * time.Minute
	// retryAfterJitter keeps the nodes that got the same Retry-After from retrying together.
	retryAfterJitter = 1.2
)

// entryState says why the cache keeps an entry, and so when it is renewed.
type entryState uint8

const (
	// removed entries are not in the cache, or not yet.
	removed entryState = iota
	// onDemand entries were fetched because a caller asked, and are renewed while in use.
	onDemand
	// retained entries are prefetched and renewed, whether they are used or not.
	retained
	// orphaned entries have lost their last pod. They stay for UnusedTTL, unrenewed.
	orphaned
)

type entry[K comparable, V any] struct {
	key   K
	state entryState
	// needed is set if a pod that Retain declared may ask for the key.
	needed  bool
	evictAt deadline // of an orphaned entry

	value           V
	hasValue        bool
	fetched         time.Time
	expires, renews deadline

	flight *flight[V]
	timer  *time.Timer
	// used is set if a caller has asked for the key since the last fetch. If no caller had asked when
	// the renewal was due, renewalSkipped is set, and the next use starts the renewal.
	used, renewalSkipped bool
	lastCaller           *providers.Caller
	share                *share[K, V] // nil once a second caller has asked

	err      error
	failedAt time.Time
	failures int
	// After a failure, these are the earliest times at which a caller and the
	// timer may start the next fetch.
	callerRetryAt, timerRetryAt time.Time
}

func (e *entry[K, V]) valid(now time.Time) bool {
	return e.hasValue && !e.expires.passed(now)
}

// fresh reports whether the value can be served at once. It is false for a valid value whose
// renewal is overdue, because the value was idle or the node slept. SDKs treat a credential near
// its end as an outage, so a caller waits briefly for the renewal. It does not wait for a renewal
// that is already failing.
func (e *entry[K, V]) fresh(now time.Time) bool {
	return e.valid(now) && (e.failures > 0 || !e.renews.passed(now.Add(-overdueAfter)))
}

// Retain declares the keys to prefetch and renew. The function needed, which may be
// nil, picks the other keys that the declared pods may ask for. An entry that the
// pods no longer need is orphaned. Retain does not block.
func (c *Cache[K, V]) Retain(keys []K, needed func(K) bool) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return
	}
	listed := make(map[*entry[K, V]]bool, len(keys))
	for _, key := range keys {
		e := c.entries[key]
		if e == nil {
			e = &entry[K, V]{key: key}
			if !c.declared {
				e.timerRetryAt = now.Add(randomPart(0, 1, c.cfg.prefetchSpread))
			}
		}
		listed[e], e.needed = true, true
		if e.state != retained {
			c.move(e, retained, now)
		}
	}
	c.declared, c.needed = true, needed
	for _, e := range c.inEvictionOrder() {
		if listed[e] || e.state == removed {
			continue
		}
		wasNeeded := e.needed
		e.needed = c.needs(e.key)
		switch {
		case e.needed && e.state != onDemand:
			c.move(e, onDemand, now)
		case wasNeeded && !e.needed:
			c.move(e, orphaned, now)
		}
	}
}

func (c *Cache[K, V]) needs(key K) bool { return c.needed != nil && c.needed(key) }

// Drop removes the entries whose keys match, and returns how many had a value.
// Retained keys are fetched again at once.
func (c *Cache[K, V]) Drop(match func(K) bool) (dropped int) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range c.inEvictionOrder() {
		if !match(e.key) {
			continue
		}
		if e.valid(now) {
			dropped++
		}
		wasRetained := e.state == retained
		c.remove(e)
		if wasRetained {
			// A new entry is made, so that a fetch that began before now cannot fill it.
			c.move(&entry[K, V]{key: e.key, needed: true}, retained, now)
		}
	}
	return dropped
}

// The methods below need c.mu to be held.

// inEvictionOrder lists every entry, starting with the first to be evicted.
func (c *Cache[K, V]) inEvictionOrder() []*entry[K, V] {
	all := append(c.orphaned.Keys(), c.onDemand.Keys()...)
	for _, e := range c.entries {
		if e.state == retained {
			all = append(all, e)
		}
	}
	return all
}

// move puts an entry into the cache in a new state, and schedules it.
func (c *Cache[K, V]) move(e *entry[K, V], to entryState, now time.Time) {
	c.remove(e)
	c.entries[e.key] = e
	e.state, e.renewalSkipped = to, false
	switch to {
	case onDemand:
		c.onDemand.Add(e, struct{}{})
	case orphaned:
		e.evictAt = deadlineAt(now.Add(UnusedTTL), now)
		c.orphaned.Add(e, struct{}{})
	}
	c.schedule(e, now)
}

func (c *Cache[K, V]) remove(e *entry[K, V]) {
	switch e.state {
	case onDemand:
		c.onDemand.Remove(e)
	case orphaned:
		c.orphaned.Remove(e)
	case retained:
		c.unlink(e)
	}
}

// unlink completes a removal. The two LRU lists call it for each entry that leaves them.
func (c *Cache[K, V]) unlink(e *entry[K, V]) {
	delete(c.entries, e.key)
	e.state = removed
	e.leaveShare()
	e.stopTimer()
}

// schedule renews or removes an entry if that is due, and otherwise sets its timer.
func (c *Cache[K, V]) schedule(e *entry[K, V], now time.Time) {
	if e.state == removed || e.flight != nil {
		return
	}
	valid := e.valid(now)
	if !valid {
		var none V
		e.value, e.hasValue = none, false
	}
	renewable := valid && !e.renews.wall.IsZero()
	switch {
	case e.state == orphaned && valid && !e.evictAt.passed(now):
		c.setTimer(e, e.evictAt.left(now))
	case e.state == orphaned:
		c.remove(e)
	case renewable && !e.renews.passed(now):
		c.setTimer(e, e.renews.left(now))
	case renewable && (e.state == retained || e.used), !valid && e.state == retained:
		if delay := max(e.timerRetryAt.Sub(now), e.fetched.Add(minRenewalInterval).Sub(now)); delay > 0 {
			c.setTimer(e, delay)
		} else {
			c.start(e, now, func() {})
		}
	case valid && !e.expires.wall.IsZero():
		e.renewalSkipped = renewable
		c.setTimer(e, e.expires.left(now))
	case !valid && e.err == nil:
		c.remove(e)
	}
}

func (c *Cache[K, V]) setTimer(e *entry[K, V], delay time.Duration) {
	if e.timer != nil {
		e.timer.Reset(delay)
		return
	}
	e.timer = time.AfterFunc(delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.schedule(e, time.Now())
	})
}

func (e *entry[K, V]) stopTimer() {
	if e.timer != nil {
		e.timer.Stop()
	}
}

// backOff remembers a failure, and sets the times of the next attempts. A caller that has no value
// to use may retry within seconds. The timer backs off further, because no caller is waiting for
// it.
func (c *Cache[K, V]) backOff(e *entry[K, V], err error, now time.Time) {
	e.err, e.failedAt = err, now
	e.failures++
	var retryAfter time.Duration
	refusal, isRefusal := errors.AsType[*providers.Refusal](err)
	if isRefusal {
		retryAfter = randomPart(1/retryAfterJitter, 1, MaxRetryDelay(refusal.RetryAfter))
	}
	callers := lifecycle.Backoff{First: c.cfg.FailureTTL, Max: 4 * c.cfg.FailureTTL}
	if c.cfg.TransientTTL > 0 && (!isRefusal || refusal.Reason != providers.ReasonCredentialRefused) {
		callers.Max = c.cfg.TransientTTL
	}
	timer := lifecycle.Backoff{First: c.cfg.FailureTTL, Max: maxRenewalDelay}
	e.callerRetryAt = now.Add(max(retryAfter, callers.Delay(e.failures)))
	e.timerRetryAt = now.Add(max(retryAfter, timer.Delay(e.failures)))
	// A failed renewal is retried for as long as the value lasts, used or not.
	e.used = true
}

// MaxRetryDelay is the longest that a failure with this Retry-After is remembered.
func MaxRetryDelay(retryAfter time.Duration) time.Duration {
	return time.Duration(retryAfterJitter * float64(min(retryAfter, maxRetryAfter)))
}

// HalfLife returns when to renew a value that was just fetched. The jitter only
// makes that earlier, so more than half of the value's life is always left.
func HalfLife(expires time.Time) time.Time {
	return time.Now().Add(randomPart(0.45, 0.5, time.Until(expires)))
}

// randomPart returns d times a random factor between low and high.
func randomPart(low, high float64, d time.Duration) time.Duration {
	return time.Duration((low + (high-low)*rand.Float64()) * float64(d))
}

// deadline is a moment on two clocks, and passes as soon as either reaches it. The
// monotonic clock stands still while the node sleeps, and the wall clock can be
// set back. The zero value never passes.
type deadline struct{ wall, monotonic time.Time }

func deadlineAt(at, now time.Time) deadline {
	if at.IsZero() {
		return deadline{}
	}
	return deadline{wall: at.Round(0), monotonic: now.Add(at.Sub(now))}
}

func (d deadline) passed(now time.Time) bool {
	return !d.wall.IsZero() && (!now.Before(d.wall) || !now.Before(d.monotonic))
}

func (d deadline) left(now time.Time) time.Duration {
	return min(d.wall.Sub(now), d.monotonic.Sub(now))
}
