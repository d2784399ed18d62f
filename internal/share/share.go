// Package share bounds what each pod, identity or tenant may take of something that they all use.
package share

import (
	"cmp"
	"context"
	"errors"
	"math"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"
)

// maxShares is above the number of pods on any node.
const maxShares = 1024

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
	shares *lru.Cache[K, *share]
}

type share struct {
	rate  *rate.Limiter
	slots chan struct{}
}

// NewTable makes a table in which every share has the same limit.
func NewTable[K comparable](limit Limit) *Table[K] {
	shares, _ := lru.New[K, *share](maxShares) // fails only on a size under one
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
	if s, ok := t.shares.Get(key); ok {
		return s
	}
	s := &share{
		rate:  rate.NewLimiter(cmp.Or(t.limit.PerSecond, rate.Inf), max(t.limit.Burst, 1)),
		slots: make(chan struct{}, cmp.Or(t.limit.InFlight, math.MaxInt32)),
	}
	if earlier, ok, _ := t.shares.PeekOrAdd(key, s); ok {
		return earlier
	}
	return s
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
