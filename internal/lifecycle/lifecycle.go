// Package lifecycle has the ways in which the proxy's loops wait: for each other,
// for the next poll, and after a failure.
package lifecycle

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Milestone is something that happens once.
type Milestone struct {
	// pending ends when the milestone is reached. reached says the same, and is quicker to read.
	pending context.Context
	end     context.CancelFunc
	reached atomic.Bool
}

// NewMilestone returns a milestone that has not been reached.
func NewMilestone() *Milestone {
	pending, end := context.WithCancel(context.Background())
	return &Milestone{pending: pending, end: end}
}

// Reach marks the milestone as reached. It may be called any number of times.
func (m *Milestone) Reach() {
	m.reached.Store(true)
	m.end()
}

// Reached reports whether the milestone has been reached. It does not wait.
func (m *Milestone) Reached() bool { return m.reached.Load() }

// Done returns a channel that is closed when the milestone is reached.
func (m *Milestone) Done() <-chan struct{} { return m.pending.Done() }

// AfterFunc is context.AfterFunc for a milestone.
func (m *Milestone) AfterFunc(f func()) (stop func() bool) { return context.AfterFunc(m.pending, f) }

// Await reports whether the milestone was reached before ctx ended.
func (m *Milestone) Await(ctx context.Context) bool {
	select {
	case <-m.Done():
	case <-ctx.Done():
	}
	return m.Reached()
}

// AwaitFor is Await with a timeout.
func (m *Milestone) AwaitFor(ctx context.Context, timeout time.Duration) bool {
	if m.Reached() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return m.Await(ctx)
}

// Broadcast tells any number of listeners of a change. Its zero value is ready.
type Broadcast struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that is closed at the next change. Call it before reading the state that
// may change, so that no change is missed.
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

// UntilNextPoll returns the time until the clock's next whole second. Waking the process
// costs more than any of its polls, so all loops that poll wake at the same moment.
func UntilNextPoll() time.Duration { return time.Second - time.Duration(time.Now().Nanosecond()) }

// Debounce waits briefly after a change, before a loop goes through all of the node's pods. A new
// pod causes a burst of changes, and the loop then handles them all at once. The delay is far
// shorter than the time from setting up a pod's network to starting its first container.
func Debounce(ctx context.Context) { Sleep(ctx, 15*time.Millisecond) }
