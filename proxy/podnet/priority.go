package podnet

import (
	"sync"
	"sync/atomic"
	"time"
)

// yieldTimeout keeps a namespace that is slow to enter from failing other pods' requests.
const yieldTimeout = 200 * time.Millisecond

// Priority makes requests wait while a new pod is being entered. Go has no priorities
// for goroutines. So on a busy node, a flood of requests could otherwise delay the entry
// until after the pod has started. The zero value is ready to use.
type Priority struct {
	mu      sync.Mutex
	entries int
	// done is closed when entries falls to zero, and is nil from then on.
	done atomic.Pointer[chan struct{}]
}

// Yield returns once no new pod is being entered, or after yieldTimeout.
func (p *Priority) Yield() {
	if done := p.done.Load(); done != nil {
		select {
		case <-*done:
		case <-time.After(yieldTimeout):
		}
	}
}

func (p *Priority) begin() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.entries++; p.entries == 1 {
		p.done.Store(new(make(chan struct{})))
	}
}

func (p *Priority) end() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.entries--; p.entries == 0 {
		close(*p.done.Swap(nil))
	}
}
