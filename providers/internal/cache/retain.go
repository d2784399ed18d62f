package cache

import "time"

const (
	// UnusedTTL is how long a value outlives its last pod: long enough for the
	// next run of a job, or to undo a mistake in the policy.
	UnusedTTL = 5 * time.Minute
	// maxLingering is above the pods of any node.
	maxLingering = 1024
)

// place is the collection that holds an entry.
type place uint8

const (
	// nowhere is an entry that is new, or has been dropped.
	nowhere place = iota
	// recent entries are renewed while in use.
	recent
	// retained entries are fetched ahead and renewed, used or not.
	retained
	// lingering entries have lost their last pod. They are never renewed.
	lingering
)

// move puts an entry in another place, and does what is due there. The lock is held.
func (c *Cache[K, V]) move(e *entry[K, V], to place, now time.Time) {
	c.remove(e)
	e.place, e.dormant = to, false
	switch to {
	case recent:
		c.recent.Add(e.key, e)
	case retained:
		c.retained[e.key] = e
	case lingering:
		e.lingers = deadlineAt(now.Add(UnusedTTL), now)
		c.lingering.Add(e.key, e)
	}
	c.schedule(e, now)
}

func (c *Cache[K, V]) remove(e *entry[K, V]) {
	switch e.place {
	case recent:
		c.recent.Remove(e.key)
	case lingering:
		c.lingering.Remove(e.key)
	case retained:
		delete(c.retained, e.key)
		e.drop()
	}
}

// Retain declares the keys that are fetched ahead and kept fresh, and by needed,
// if given, the others that declared pods may ask for. Entries that were one or
// the other, and now are neither, linger. It does not block.
func (c *Cache[K, V]) Retain(keys []K, needed func(K) bool) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return
	}
	c.needed = needed
	c.declarations++
	for _, key := range keys {
		e := c.peek(key)
		if e == nil {
			e = &entry[K, V]{key: key}
			if c.declarations == 1 {
				e.tryAgain = now.Add(between(0, 1, c.cfg.WarmUp))
			}
		}
		if e.declared, e.needed = c.declarations, true; e.place != retained {
			c.move(e, retained, now)
		}
	}
	for _, e := range c.entries() {
		if e.declared == c.declarations || e.place == nowhere {
			continue
		}
		wasNeeded := e.needed
		e.needed = c.needs(e.key)
		switch {
		case e.needed && e.place != recent:
			c.move(e, recent, now)
		case wasNeeded && !e.needed:
			c.move(e, lingering, now)
		}
	}
}

func (c *Cache[K, V]) needs(key K) bool { return c.needed != nil && c.needed(key) }

// Drop discards the entries whose keys match, and returns how many had a value.
// Retained ones are fetched again at once.
func (c *Cache[K, V]) Drop(match func(K) bool) (dropped int) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range c.entries() {
		if !match(e.key) {
			continue
		}
		if e.valid(now) {
			dropped++
		}
		// The successor is a new entry, so that no fetch begun before now fills it.
		wasRetained := e.place == retained
		if c.remove(e); wasRetained {
			c.move(&entry[K, V]{key: e.key, needed: true}, retained, now)
		}
	}
	return dropped
}
