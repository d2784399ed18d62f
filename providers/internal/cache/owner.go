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

// maxOwners is well above the pods of any node.
const maxOwners = 2048

// ownerID is a pod's UID, so that a pod has one share at all its addresses and
// inherits none. Only a caller that is no pod goes by its address.
type ownerID struct {
	uid  string
	addr netip.Addr
}

func idOf(asker *providers.Caller) ownerID {
	switch {
	case asker == nil:
		return ownerID{}
	case asker.UID == "":
		return ownerID{addr: asker.Addr}
	}
	return ownerID{uid: asker.UID}
}

// owner is one caller's share of the cache and of the upstream.
type owner[K comparable] struct {
	id      ownerID
	keys    []K // that only this caller has asked for, oldest first
	fetches *rate.Limiter
}

func (c *Cache[K, V]) ownerOf(asker *providers.Caller) *owner[K] {
	o, ok := c.owners.Get(idOf(asker))
	if !ok {
		o = &owner[K]{id: idOf(asker), fetches: rate.NewLimiter(cmp.Or(c.cfg.CallerRate, rate.Inf), max(c.cfg.CallerBurst, 1))}
		c.owners.Add(o.id, o)
	}
	return o
}

// add makes an entry, at the asker's own expense if it has too many.
func (c *Cache[K, V]) add(key K, asker *providers.Caller) *entry[K, V] {
	e := &entry[K, V]{key: key, used: true, asker: asker, place: recent, needed: c.needs(key)}
	if asker != nil {
		e.owner = c.ownerOf(asker)
		if len(e.owner.keys) >= c.cfg.PerCaller {
			c.recent.Remove(e.owner.keys[0])
		}
		e.owner.keys = append(e.owner.keys, key)
	}
	c.recent.Add(key, e)
	return e
}

func (e *entry[K, V]) disown() {
	if e.owner != nil {
		e.owner.keys = slices.DeleteFunc(e.owner.keys, func(key K) bool { return key == e.key })
		e.owner = nil
	}
}

// charge takes one fetch from the asker's share, waiting briefly for it. It comes
// before the fetch starts, so that a caller over its share never fails a fetch
// that its neighbours wait for.
func (c *Cache[K, V]) charge(ctx context.Context, asker *providers.Caller) (release func(), err error) {
	if asker == nil {
		return func() {}, nil
	}
	c.mu.Lock()
	o := c.ownerOf(asker)
	c.mu.Unlock()
	patience := min(c.cfg.Wait/2, time.Second)
	paced, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if o.fetches.Wait(paced) != nil {
		return nil, cmp.Or(context.Cause(ctx), upstream.ErrOverShare)
	}
	ctx, cancel = context.WithTimeoutCause(ctx, patience, upstream.ErrOverShare)
	defer cancel()
	return c.ownerFlights.Acquire(ctx, o.id)
}
