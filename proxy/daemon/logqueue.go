// This file stands between a process and the reader of its log, so that
// nothing waits for that reader. Lines that do not fit in the queue, or cannot
// be written, are counted, and the log says so once it flows again.

package daemon

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// capacity holds a few thousand lines: all that a full node logs at its start.
	capacity = 1 << 20
	// closePatience is how long an exit gives the reader to take the last lines.
	closePatience = time.Second
	// retryPause is the time between two attempts to state a loss.
	retryPause = time.Second
)

// LogQueue is an io.Writer that never blocks and never fails. Each write is a line.
type LogQueue struct {
	to     io.Writer
	notice func(lost int) []byte
	lost   atomic.Uint64

	mu      sync.Mutex
	entries []entry
	size    int // of the lines that wait, and those being written

	wake, closing, closed chan struct{}
	// torn is set while the last line was written in part, as on a full disk.
	torn bool
}

// entry is a line, and the number of lines that were dropped after it.
type entry struct {
	line    []byte
	dropped int
}

// NewLogQueue starts to pass lines on. notice makes the line that states a loss.
func NewLogQueue(to io.Writer, notice func(lost int) []byte) *LogQueue {
	q := &LogQueue{to: to, notice: notice, wake: make(chan struct{}, 1), closing: make(chan struct{}), closed: make(chan struct{})}
	go q.run()
	return q
}

// Write queues a line, or drops it if the queue is full.
func (q *LogQueue) Write(line []byte) (int, error) {
	q.mu.Lock()
	if q.size+len(line) <= capacity {
		q.size += len(line)
		q.entries = append(q.entries, entry{line: bytes.Clone(line)})
	} else {
		if len(q.entries) == 0 {
			q.entries = append(q.entries, entry{})
		}
		q.entries[len(q.entries)-1].dropped++
		q.lost.Add(1)
	}
	q.mu.Unlock()
	select {
	case q.wake <- struct{}{}:
	default:
	}
	return len(line), nil
}

// Lost is the number of lines that never reached the reader.
func (q *LogQueue) Lost() uint64 { return q.lost.Load() }

// Close writes the lines that wait, but gives up on a reader that does not take them.
func (q *LogQueue) Close() {
	close(q.closing)
	select {
	case <-q.closed:
	case <-time.After(closePatience):
	}
}

func (q *LogQueue) run() {
	defer close(q.closed)
	var retry <-chan time.Time
	for unstated := 0; ; {
		select {
		case <-q.wake:
		case <-retry:
		case <-q.closing:
			q.flush(unstated)
			return
		}
		if unstated = q.flush(unstated); unstated > 0 {
			retry = time.After(retryPause)
		}
	}
}

// flush writes what waits, with a notice wherever lines are missing. It takes
// and returns the number of lost lines that no notice has stated yet.
func (q *LogQueue) flush(unstated int) int {
	q.mu.Lock()
	entries := q.entries
	q.entries = nil
	q.mu.Unlock()

	for i, e := range entries {
		unstated = q.state(unstated) + e.dropped
		if len(e.line) > 0 && !q.write(e.line) {
			q.lost.Add(1)
			unstated++
		}
		entries[i].line = nil
		q.mu.Lock()
		q.size -= len(e.line)
		q.mu.Unlock()
	}
	return q.state(unstated)
}

// state writes the notice of a loss, and returns what is still to be stated.
func (q *LogQueue) state(lost int) int {
	if lost > 0 && q.write(q.notice(lost)) {
		return 0
	}
	return lost
}

func (q *LogQueue) write(line []byte) bool {
	if q.torn {
		line = append([]byte("\n"), line...)
	}
	written, err := q.to.Write(line)
	if written > 0 {
		q.torn = err != nil
	}
	return err == nil
}
