package upstream

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"golang.org/x/time/rate"
)

var errBusy = errors.New("the node has used up its budget of calls to the metadata service")

// Limits keep the node under the metadata service's own limits. Zero means no limit.
type Limits struct {
	// PerSecond and Burst together must stay under what the service allows in
	// any one second, with room for the node's own agents.
	PerSecond rate.Limit
	Burst     int
	// BorrowAfter, if set, lets a call that finds the rate used up go at once, provided that no call
	// has had to wait for this long. The next call is delayed instead. So a rare burst can be one call
	// longer, while the calls in any one second stay within the same bound.
	BorrowAfter time.Duration
	InFlight    int
}

type urgentKey struct{}

// Urgent marks the calls that a credential depends on. They go before all other calls.
func Urgent(ctx context.Context) context.Context {
	return context.WithValue(ctx, urgentKey{}, struct{}{})
}

type limiter struct {
	rateLimit *rate.Limiter
	next      Semaphore // held by the ordinary call that is next
	inFlight  Semaphore

	borrowAfter time.Duration
	// lastWait is when an ordinary call last found the rate used up. The semaphore next protects it.
	lastWait time.Time
}

func newLimiter(limits Limits) *limiter {
	return &limiter{
		rateLimit: rate.NewLimiter(cmp.Or(limits.PerSecond, rate.Inf), max(limits.Burst, 1)),
		next:      NewSemaphore(1), inFlight: NewSemaphore(limits.InFlight), borrowAfter: limits.BorrowAfter,
	}
}

// admit waits until the call may be sent. The caller releases inFlight when the call is over.
func (l *limiter) admit(ctx context.Context) error {
	// The slot is taken before the rate limit is applied. In the other order, calls that then waited
	// for a slot could all be sent at the same moment.
	if l.inFlight.Acquire(ctx) != nil {
		return errBusy
	}
	if l.wait(ctx) != nil {
		l.inFlight.Release()
		return errBusy
	}
	return nil
}

// wait applies the rate limit. Urgent calls reserve their turn in advance. Ordinary
// calls go one after another, and take only the turns that nobody has reserved.
func (l *limiter) wait(ctx context.Context) error {
	if ctx.Value(urgentKey{}) != nil {
		return l.rateLimit.Wait(ctx)
	}
	if err := l.next.Acquire(ctx); err != nil {
		return err
	}
	defer l.next.Release()
	for !l.rateLimit.Allow() {
		idle := l.borrowAfter > 0 && time.Since(l.lastWait) >= l.borrowAfter
		l.lastWait = time.Now()
		if idle && l.rateLimit.Tokens() >= 0 {
			l.rateLimit.Reserve()
			return nil
		}
		untilFree := time.Duration((1 - l.rateLimit.Tokens()) / float64(l.rateLimit.Limit()) * float64(time.Second))
		select {
		case <-time.After(max(untilFree, time.Millisecond)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Semaphore bounds the calls in flight.
type Semaphore chan struct{}

// NewSemaphore makes a semaphore. Zero slots means no bound.
func NewSemaphore(slots int) Semaphore { return make(Semaphore, cmp.Or(slots, math.MaxInt32)) }

// Acquire waits for a slot.
func (s Semaphore) Acquire(ctx context.Context) error {
	select {
	case s <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Release gives a slot back.
func (s Semaphore) Release() { <-s }
