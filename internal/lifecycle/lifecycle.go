// Package lifecycle has the few ways in which the proxy's parts wait for each other.
package lifecycle

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Milestone is something that happens once.
type Milestone struct {
	done    chan struct{}
	reached atomic.Bool
}

// NewMilestone returns one that has not been reached.
func NewMilestone() *Milestone { return &Milestone{done: make(chan struct{})} }

// Reach may be called any number of times.
func (m *Milestone) Reach() {
	if m.reached.CompareAndSwap(false, true) {
		close(m.done)
	}
}

// Reached does not wait.
func (m *Milestone) Reached() bool { return m.reached.Load() }

// Done is closed when the milestone is reached.
func (m *Milestone) Done() <-chan struct{} { return m.done }

// Await reports whether the milestone was reached before ctx ended.
func (m *Milestone) Await(ctx context.Context) bool {
	select {
	case <-m.done:
	case <-ctx.Done():
	}
	return m.Reached()
}

// AwaitFor is Await with a limit on the wait.
func (m *Milestone) AwaitFor(ctx context.Context, limit time.Duration) bool {
	if m.Reached() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return m.Await(ctx)
}

// Broadcast tells any number of listeners of a change. Its zero value is ready.
type Broadcast struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next is closed at the next change. Call it before looking at what may change,
// so that no change falls in between.
func (b *Broadcast) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Notify announces a change. It does not block.
func (b *Broadcast) Notify() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}

// Sleep reports whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// gatherTime is far less than a runtime takes from a pod's network to its first instruction.
const gatherTime = 15 * time.Millisecond

// Gather comes between a change and a pass over all of the node's pods. A new pod
// is a burst of changes, and one pass then does for them all.
func Gather(ctx context.Context) { Sleep(ctx, gatherTime) }
