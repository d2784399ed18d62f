package cache

import (
	"context"
	"net/http"
	"net/netip"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Get returns these errors if it may start no fetch.
var (
	ErrOverShare = providers.Refuse(providers.ReasonLimit, http.StatusTooManyRequests, "the caller has used up its share of upstream calls").
			WithFix("ask for fewer different things a second")
	ErrTenantOverShare = providers.Refuse(providers.ReasonLimit, http.StatusTooManyRequests, "the caller's namespace has used up its share of upstream calls").
				WithFix("have the namespace's pods ask for fewer different things a second")
)

// account is the share that a fetch counts against. A tenant's prefetches and renewals have an
// account of their own, so that its pods' requests never wait behind them.
type account struct {
	tenant     string
	background bool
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

func tenantOf(caller *providers.Caller) string {
	if caller == nil {
		return proxy
	}
	return caller.Tenant()
}

// charge takes one fetch from the shares of a caller and of its tenant, and waits briefly if one is
// used up. It comes before the fetch starts, so that a caller over its share never delays a fetch
// that its neighbours are waiting for.
func (c *Cache[K, V]) charge(ctx context.Context, key K, caller *providers.Caller) (release func(), err error) {
	if caller == nil {
		return func() {}, nil
	}
	// The other half of the wait is left for the fetch.
	ctx, cancel := context.WithTimeout(ctx, c.cfg.Wait/2)
	defer cancel()
	briefly, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	releaseCaller, err := c.callerShares.Take(briefly, idOf(caller))
	if err != nil {
		return nil, ErrOverShare
	}
	releaseTenant, err := c.chargeTenant(ctx, key, account{tenant: caller.Tenant()})
	if err != nil {
		releaseCaller()
		return nil, err
	}
	return func() { releaseTenant(); releaseCaller() }, nil
}

func (c *Cache[K, V]) chargeTenant(ctx context.Context, key K, from account) (release func(), err error) {
	releaseKey, err := c.admit(ctx, key, from)
	if err != nil {
		return nil, err
	}
	releaseTenant, err := c.tenantShares.Take(ctx, from)
	if err != nil {
		releaseKey()
		return nil, ErrTenantOverShare
	}
	return func() { releaseTenant(); releaseKey() }, nil
}

// queue starts a prefetch or a renewal once its tenant's share allows that. Until then the entry has
// no flight, so a caller that asks for it starts a fetch of its own. c.mu must be held.
func (c *Cache[K, V]) queue(e *entry[K, V]) {
	from := account{tenant: proxy, background: true}
	if len(e.holders) == 1 { // what several tenants use waits for none of them
		from.tenant = e.holders[0].tenant
	}
	ctx, cancel := context.WithCancel(c.ctx)
	e.dequeue = cancel
	c.flights.Go(func() {
		release, err := c.chargeTenant(ctx, e.key, from)
		if err != nil {
			return // the entry was dequeued
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if ctx.Err() != nil {
			release()
			return
		}
		c.start(e, from.tenant, release)
	})
}
