package cache

import (
	"cmp"
	"maps"
	"slices"
	"unique"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// entryBytes is about what an ordinary entry takes. A larger value counts as several entries.
	entryBytes = 4 << 10
	// maxHolders is more than the tenants on a node. It keeps a value that never expires from
	// remembering every tenant that has come and gone.
	maxHolders = 256
	// proxy is the tenant of the entries that no caller is known to have asked for.
	proxy = ""
)

// holding is the part of a cache that one tenant has asked for. An entry stays for as long as any
// tenant holds it, and a full cache takes from the tenant that holds the most. So no tenant can evict
// what a lighter tenant uses.
type holding[K comparable, V any] struct {
	tenant string
	// byIdentity lists each identity's entries, oldest first. Keys are large, so tenants share one copy of each.
	byIdentity map[unique.Handle[K]][]*entry[K, V]
	// count is the number of its entries, and cost their sum.
	count, cost int
}

// The methods below need c.mu to be held.

// add makes an entry on demand. If the caller has too many of its own, one of those makes room.
func (c *Cache[K, V]) add(key K, caller *providers.Caller) *entry[K, V] {
	e := &entry[K, V]{key: key, state: onDemand, needed: c.needs(key), used: true, usedAt: c.tick(), lastCaller: caller}
	if caller != nil {
		e.owner = new(idOf(caller))
		if own := c.owned[*e.owner]; len(own) >= c.cfg.PerCaller {
			c.remove(slices.MinFunc(own, byEvictionOrder))
		}
		c.owned[*e.owner] = append(c.owned[*e.owner], e)
	}
	c.entries[key] = e
	c.hold(e, tenantOf(caller))
	c.reweigh(e)
	return e
}

func (c *Cache[K, V]) remove(e *entry[K, V]) {
	delete(c.entries, e.key)
	e.state = removed
	e.stopTimer()
	c.disown(e)
	c.reweigh(e)
	for len(e.holders) > 0 {
		c.release(e, e.holders[0])
	}
}

// disown stops counting the entry against the caller that first asked for it.
func (c *Cache[K, V]) disown(e *entry[K, V]) {
	if e.owner != nil {
		unlist(c.owned, *e.owner, e)
		e.owner = nil
	}
}

func (e *entry[K, V]) tenants() (names []string) {
	for _, h := range e.holders {
		names = append(names, h.tenant)
	}
	return names
}

func (c *Cache[K, V]) hold(e *entry[K, V], tenant string) {
	if slices.ContainsFunc(e.holders, func(h *holding[K, V]) bool { return h.tenant == tenant }) {
		return
	}
	if len(e.holders) == maxHolders {
		c.release(e, e.holders[0])
	}
	h := c.holdings[tenant]
	if h == nil {
		h = &holding[K, V]{tenant: tenant, byIdentity: map[unique.Handle[K]][]*entry[K, V]{}}
		c.holdings[tenant] = h
	}
	for _, identity := range c.identitiesOf(e.key) {
		handle := unique.Make(identity)
		h.byIdentity[handle] = append(h.byIdentity[handle], e)
	}
	h.count, h.cost = h.count+1, h.cost+e.cost
	e.holders = append(e.holders, h)
}

func (c *Cache[K, V]) release(e *entry[K, V], h *holding[K, V]) {
	for _, identity := range c.identitiesOf(e.key) {
		unlist(h.byIdentity, unique.Make(identity), e)
	}
	h.count, h.cost = h.count-1, h.cost-e.cost
	e.holders = without(e.holders, h)
	if h.count == 0 {
		delete(c.holdings, h.tenant)
	}
}

// reweigh counts an entry anew, after a change of its state or its value. Retained entries are never
// evicted, so they cost nothing here, and have a bound of their own.
func (c *Cache[K, V]) reweigh(e *entry[K, V]) {
	more := -e.cost
	if e.state == onDemand || e.state == orphaned {
		more += 1 + e.bytes/entryBytes
	}
	e.cost, c.cost = e.cost+more, c.cost+more
	for _, h := range e.holders {
		h.cost += more
	}
}

// trim evicts entries until the cache is within its size.
func (c *Cache[K, V]) trim() {
	for c.cost > c.cfg.Size {
		heaviest := slices.MaxFunc(slices.Collect(maps.Values(c.holdings)), func(a, b *holding[K, V]) int { return a.cost - b.cost })
		var first *entry[K, V]
		for _, entries := range heaviest.byIdentity {
			if e := slices.MinFunc(entries, byEvictionOrder); first == nil || byEvictionOrder(e, first) < 0 {
				first = e
			}
		}
		if len(first.holders) == 1 {
			c.remove(first)
		} else {
			c.release(first, heaviest)
		}
	}
}

// byEvictionOrder puts remembered failures first, so that they never push out a value. Orphaned
// entries follow, and then the entries that were least recently used.
func byEvictionOrder[K comparable, V any](a, b *entry[K, V]) int {
	return cmp.Or(a.worth()-b.worth(), a.usedAt-b.usedAt)
}

func (e *entry[K, V]) worth() int {
	if e.state != retained && !e.hasValue && e.flight == nil {
		return 0
	}
	return int(e.state)
}

// tick returns a number that orders the uses of entries.
func (c *Cache[K, V]) tick() int {
	c.uses++
	return c.uses
}

func without[T comparable](list []T, item T) []T {
	at := slices.Index(list, item)
	return slices.Delete(list, at, at+1)
}

// unlist takes an item out of a key's list, and deletes a list that becomes empty.
func unlist[K, T comparable](lists map[K][]T, key K, item T) {
	if lists[key] = without(lists[key], item); len(lists[key]) == 0 {
		delete(lists, key)
	}
}
