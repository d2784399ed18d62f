package upstream

import (
	"context"
	"sync"
)

// Semaphore bounds the calls in flight for each of many keys, so that a key whose
// calls hang delays no other. It holds no memory for an idle key.
type Semaphore[K comparable] struct {
	// Slots is how many may hold one key at once. Zero: any number.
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
