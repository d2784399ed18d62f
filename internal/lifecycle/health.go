// This file notices a loop that is stuck. The proxy's loops sleep until
// something changes, so silence proves nothing: a loop is stuck when one pass of
// it does not end.

package lifecycle

import (
	"slices"
	"sync"
	"time"
)

// Monitor knows the passes in progress. A nil one does nothing.
type Monitor struct {
	// Patience is how long a pass may take.
	Patience time.Duration

	mu     sync.Mutex
	passes []*pass
}

type pass struct {
	what  string
	began time.Time
}

// Begin notes the start of a pass, and returns what notes its end, which may be
// called again. what is a phrase such as "reloading the policy".
func (m *Monitor) Begin(what string) (end func()) {
	if m == nil {
		return func() {}
	}
	p := &pass{what, time.Now()}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.passes = append(m.passes, p)
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.passes = slices.DeleteFunc(m.passes, func(other *pass) bool { return other == p })
	}
}

// Stuck lists the passes that have outlasted Patience.
func (m *Monitor) Stuck() (stuck []string) {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.passes {
		if time.Since(p.began) > m.Patience && !slices.Contains(stuck, p.what) {
			stuck = append(stuck, p.what)
		}
	}
	return stuck
}
