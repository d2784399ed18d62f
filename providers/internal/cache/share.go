package cache

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// maxShares is well above the number of pods on any node.
const maxShares = 2048

// share is one caller's part of the cache and of the upstream's capacity. A caller
// that exceeds it evicts and delays only itself.
type share[K comparable, V any] struct {
	id       callerID
	entries  []*entry[K, V] // the entries that only this caller has asked for, oldest first
	fetches  *rate.Limiter
	inFlight upstream.Semaphore
}

// callerID is a pod's UID, so that a pod has one share at all its addresses, and
// does not inherit the share of the last pod there. A static caller has only its address.
type callerID struct {
	uid  string
	addr netip.Addr
}

func idOf(caller *providers.Caller) callerID {
	switch {
	case caller == nil:
		return callerID{}
	case caller.UID == "":
		return callerID{addr: caller.Addr}
	}
	return callerID{uid: caller.UID}
}

// charge takes one fetch from the caller's share, and waits briefly if the share is used up. It
// comes before the fetch starts, so that a caller over its share never fails a fetch that its
// neighbours are waiting for.
func (c *Cache[K, V]) charge(ctx context.Context, caller *providers.Caller) (release func(), err error) {
	if caller == nil {
		return func() {}, nil
	}
	c.mu.Lock()
	s := c.shareOf(caller)
	c.mu.Unlock()
	timeout := min(c.cfg.Wait/2, time.Second)
	rateCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if s.fetches.Wait(rateCtx) != nil {
		return nil, cmp.Or(context.Cause(ctx), error(ErrOverShare))
	}
	ctx, cancel = context.WithTimeoutCause(ctx, timeout, ErrOverShare)
	defer cancel()
	return s.inFlight.Release, s.inFlight.Acquire(ctx)
}

// add makes an entry on demand. If the caller's share is full, it evicts the
// caller's oldest entry. c.mu must be held.
func (c *Cache[K, V]) add(key K, caller *providers.Caller) *entry[K, V] {
	e := &entry[K, V]{key: key, state: onDemand, needed: c.needs(key), used: true, lastCaller: caller}
	if caller != nil {
		e.share = c.shareOf(caller)
		if len(e.share.entries) >= c.cfg.PerCaller {
			c.remove(e.share.entries[0])
		}
		e.share.entries = append(e.share.entries, e)
	}
	c.entries[key] = e
	c.onDemand.Add(e, struct{}{})
	return e
}

func (c *Cache[K, V]) shareOf(caller *providers.Caller) *share[K, V] {
	s, ok := c.shares.Get(idOf(caller))
	if !ok {
		s = &share[K, V]{id: idOf(caller), inFlight: upstream.NewSemaphore(c.cfg.CallerInFlight)}
		s.fetches = rate.NewLimiter(cmp.Or(c.cfg.CallerRate, rate.Inf), max(c.cfg.CallerBurst, 1))
		c.shares.Add(s.id, s)
	}
	return s
}

// leaveShare stops counting the entry against the caller that first asked for it.
func (e *entry[K, V]) leaveShare() {
	if e.share != nil {
		e.share.entries = slices.DeleteFunc(e.share.entries, func(other *entry[K, V]) bool { return other == e })
		e.share = nil
	}
}
