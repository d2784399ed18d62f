package upstream

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// ErrBusy is a call that was not admitted before its context ended.
var ErrBusy = errors.New("the node has used up its budget of calls to the metadata service")

// ErrOverShare is a call that was not made because its caller had made too many.
var ErrOverShare = errors.New("the caller has used up its share of upstream calls")

// Limits keep the node under the metadata service's own limits. Zero means no limit.
type Limits struct {
	// PerSecond and Burst together must stay under what the service allows in
	// any one second, with room for the node's own agents.
	PerSecond rate.Limit
	Burst     int
	// BorrowAfter lets one call go early, and delays the next call instead, if no
	// call has had to wait for this long. A burst can then be one call longer
	// without adding a call to its second.
	BorrowAfter time.Duration
	InFlight    int
}

type urgentKey struct{}

// Urgent marks calls that a credential depends on. They go before all others.
func Urgent(ctx context.Context) context.Context {
	return context.WithValue(ctx, urgentKey{}, struct{}{})
}

type limiter struct {
	pace  *rate.Limiter
	next  Semaphore[struct{}] // held by the ordinary call that is next
	slots Semaphore[struct{}]

	borrowAfter time.Duration
	// lastWait is when an ordinary call last found the rate used up. next guards it.
	lastWait time.Time
}

func newLimiter(limits Limits) *limiter {
	l := &limiter{pace: rate.NewLimiter(cmp.Or(limits.PerSecond, rate.Inf), max(limits.Burst, 1)), borrowAfter: limits.BorrowAfter}
	l.next.Slots, l.slots.Slots = 1, limits.InFlight
	return l
}

// admit waits until the call may be sent. The caller runs done when it is over.
func (l *limiter) admit(ctx context.Context) (done func(), err error) {
	// The slot comes first: calls that were paced while they waited for one
	// would all be sent at the same moment.
	if done, err = l.slots.Acquire(ctx, struct{}{}); err != nil {
		return nil, ErrBusy
	}
	if l.wait(ctx) != nil {
		done()
		return nil, ErrBusy
	}
	return done, nil
}

// wait applies the rate limit. Urgent calls reserve their turn in advance. Ordinary
// calls go one after another, and take only the turns that nobody has reserved.
func (l *limiter) wait(ctx context.Context) error {
	if ctx.Value(urgentKey{}) != nil {
		return l.pace.Wait(ctx)
	}
	release, err := l.next.Acquire(ctx, struct{}{})
	if err != nil {
		return err
	}
	defer release()
	for !l.pace.Allow() {
		idle := l.borrowAfter > 0 && time.Since(l.lastWait) >= l.borrowAfter
		l.lastWait = time.Now()
		if idle && l.pace.Tokens() >= 0 {
			l.pace.Reserve()
			return nil
		}
		untilFree := time.Duration((1 - l.pace.Tokens()) / float64(l.pace.Limit()) * float64(time.Second))
		select {
		case <-time.After(max(untilFree, time.Millisecond)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Semaphore bounds the calls in flight for each of many keys, so that a key whose
// calls hang delays no other. It holds no memory for an idle key.
type Semaphore[K comparable] struct {
	// Slots is how many calls each key may have at once. Zero means any number.
	Slots int

	mu   sync.Mutex
	keys map[K]*queue
}

type queue struct {
	slots chan struct{}
	users int // holders and waiters; guarded by Semaphore.mu
}

// Acquire waits for one of the key's slots. The caller runs release once.
func (s *Semaphore[K]) Acquire(ctx context.Context, key K) (release func(), err error) {
	if s.Slots == 0 {
		return func() {}, nil
	}
	q := s.join(key)
	select {
	case q.slots <- struct{}{}:
		return func() {
			<-q.slots
			s.leave(key, q)
		}, nil
	case <-ctx.Done():
		s.leave(key, q)
		return nil, context.Cause(ctx)
	}
}

func (s *Semaphore[K]) join(key K) *queue {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys == nil {
		s.keys = map[K]*queue{}
	}
	if s.keys[key] == nil {
		s.keys[key] = &queue{slots: make(chan struct{}, s.Slots)}
	}
	s.keys[key].users++
	return s.keys[key]
}

func (s *Semaphore[K]) leave(key K, q *queue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if q.users--; q.users == 0 {
		delete(s.keys, key)
	}
}
