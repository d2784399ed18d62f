package lifecycle

import (
	"slices"
	"sync"
	"time"
)

// Monitor notices a loop that is stuck. The proxy's loops sleep until something changes, so silence
// proves nothing. A loop is stuck when a task that it began does not end. A nil Monitor does
// nothing.
type Monitor struct {
	// Timeout is how long a task may take.
	Timeout time.Duration

	mu    sync.Mutex
	tasks []*task
}

type task struct {
	name  string
	began time.Time
}

// Begin notes the start of a task, and returns a function that notes its end and may be called more
// than once. The name is a phrase such as "reloading the policy".
func (m *Monitor) Begin(name string) (end func()) {
	if m == nil {
		return func() {}
	}
	t := &task{name, time.Now()}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tasks = append(m.tasks, t)
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.tasks = slices.DeleteFunc(m.tasks, func(other *task) bool { return other == t })
	}
}

// Stuck lists the tasks that have outlasted Timeout.
func (m *Monitor) Stuck() (stuck []string) {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range m.tasks {
		if time.Since(t.began) > m.Timeout && !slices.Contains(stuck, t.name) {
			stuck = append(stuck, t.name)
		}
	}
	return stuck
}
