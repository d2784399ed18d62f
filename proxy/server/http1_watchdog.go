package server

import (
	"sync"
	"sync/atomic"
	"time"
)

// watchdog interrupts a connection that stays too long in one phase. Deadlines
// would reset a timer at each phase of each request. This only notes a time,
// and looks at it when its one timer falls due.
type watchdog struct {
	started time.Time
	until   atomic.Int64 // as a time.Duration since started

	mu    sync.Mutex
	timer *time.Timer // nil once stopped
}

// longestNap is the shortest allowance after the first, so none is overslept.
const longestNap = min(RequestTimeout, replyTimeout)

func (w *watchdog) start(allowance time.Duration, interrupt func()) {
	w.started = time.Now()
	w.until.Store(int64(allowance))
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer = time.AfterFunc(allowance, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		switch left := time.Duration(w.until.Load()) - time.Since(w.started); {
		case w.timer == nil:
		case left > 0:
			w.timer.Reset(min(left, longestNap))
		default:
			interrupt()
		}
	})
}

// allow begins a phase that may last this long.
func (w *watchdog) allow(allowance time.Duration) {
	w.until.Store(int64(time.Since(w.started) + allowance))
}

func (w *watchdog) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer.Stop()
	w.timer = nil
}
