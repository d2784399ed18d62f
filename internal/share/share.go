// Package share bounds what each pod, identity or tenant may take of something that they all use.
package share

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"
)

const (
	// maxShares is above the number of pods on any node.
	maxShares = 1024
	// idleAfter is far longer than the time from finding a share to taking from it.
	idleAfter = time.Second
)

// ErrUsedUp means that a share's rate allows nothing more before the context's deadline.
var ErrUsedUp = errors.New("the share is used up")

// Limit is the size of one share. Zero means no bound.
type Limit struct {
	PerSecond       rate.Limit
	Burst, InFlight int
}

// Table holds a share for each key. A key that has used up its share delays no other key.
type Table[K comparable] struct {
	limit  Limit
	mu     sync.Mutex
	shares *simplelru.LRU[K, *share]
}

type share struct {
	rate  *rate.Limiter
	slots chan struct{}
	// found is when the share was last looked up. The table's lock protects it.
	found time.Time
}

// NewTable makes a table in which every share has the same limit.
func NewTable[K comparable](limit Limit) *Table[K] {
	shares, _ := simplelru.NewLRU[K, *share](maxShares, nil) // fails only on a size under one
	return &Table[K]{limit: limit, shares: shares}
}

// Take waits until the key may begin one more piece of work. Call release when that work is over.
// Those who wait for one key are served in the order of their arrival.
func (t *Table[K]) Take(ctx context.Context, key K) (release func(), err error) {
	s := t.shareOf(key)
	// The slot is taken before the rate is applied. In the other order, work that then waited for a
	// slot could all begin at the same moment.
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	release = func() { <-s.slots }
	if s.rate.Wait(ctx) != nil {
		release()
		return nil, cmp.Or(context.Cause(ctx), ErrUsedUp)
	}
	return release, nil
}

// Rate returns the key's rate limiter, for work that must not wait.
func (t *Table[K]) Rate(key K) *rate.Limiter { return t.shareOf(key).rate }

func (t *Table[K]) shareOf(key K) *share {
	now := time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	// An idle share is the same as a new one, so pods that have gone leave nothing behind.
	for _, oldest, ok := t.shares.GetOldest(); ok && oldest.isIdle(now); _, oldest, ok = t.shares.GetOldest() {
		t.shares.RemoveOldest()
	}
	s, ok := t.shares.Get(key)
	if !ok {
		s = &share{
			rate:  rate.NewLimiter(cmp.Or(t.limit.PerSecond, rate.Inf), max(t.limit.Burst, 1)),
			slots: make(chan struct{}, cmp.Or(t.limit.InFlight, math.MaxInt32)),
		}
		t.shares.Add(key, s)
	}
	s.found = now
	return s
}

func (s *share) isIdle(now time.Time) bool {
	return now.Sub(s.found) > idleAfter && len(s.slots) == 0 && s.rate.TokensAt(now) >= float64(s.rate.Burst())
}

// Queue is one rate limit at which tenants take turns. A tenant that is alone may use all of it.
type Queue struct {
	turns *Table[string]
	rate  *rate.Limiter
}

// NewQueue makes a queue.
func NewQueue(perSecond rate.Limit, burst int) *Queue {
	return &Queue{turns: NewTable[string](Limit{InFlight: 1}), rate: rate.NewLimiter(perSecond, burst)}
}

// Wait waits behind at most one piece of work of each other tenant.
func (q *Queue) Wait(ctx context.Context, tenant string) error {
	release, err := q.turns.Take(ctx, tenant)
	if err != nil {
		return err
	}
	defer release()
	return q.rate.Wait(ctx)
}
