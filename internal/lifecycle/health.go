package lifecycle

import (
	"slices"
	"sync"
	"time"
)

// Monitor notices a loop that is stuck. The proxy's loops sleep until something
// changes, so silence proves nothing: a loop is stuck when one pass of it does
// not end. A nil Monitor does nothing.
type Monitor struct {
	// Timeout is how long a pass may take.
	Timeout time.Duration

	mu     sync.Mutex
	passes []*pass
}

type pass struct {
	name  string
	began time.Time
}

// Begin notes the start of a pass, and returns a function that notes its end and may be
// called more than once. The name is a phrase such as "reloading the policy".
func (m *Monitor) Begin(name string) (end func()) {
	if m == nil {
		return func() {}
	}
	p := &pass{name, time.Now()}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.passes = append(m.passes, p)
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.passes = slices.DeleteFunc(m.passes, func(other *pass) bool { return other == p })
	}
}

// Stuck lists the passes that have outlasted Timeout.
func (m *Monitor) Stuck() (stuck []string) {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.passes {
		if time.Since(p.began) > m.Timeout && !slices.Contains(stuck, p.name) {
			stuck = append(stuck, p.name)
		}
	}
	return stuck
}
