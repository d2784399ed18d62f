package daemon

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// logCapacity, in bytes, holds a few thousand lines, which is all that a full node logs at its start.
	logCapacity = 1 << 20
	// logCloseTimeout is how long an exit gives the reader to take the last lines.
	logCloseTimeout = time.Second
	// noticeInterval is the time between two attempts to write the notice of a loss.
	noticeInterval = time.Second
)

// LogQueue stands between a process and the reader of its log, so that nothing waits for
// the reader. Each write is a line, and never blocks or fails. Lines that do not fit in the
// queue, or cannot be written, are counted, and the log says so once it flows again.
type LogQueue struct {
	to     io.Writer
	notice func(lost int) []byte
	lost   atomic.Uint64

	mu      sync.Mutex
	entries []logEntry
	size    int // the bytes of the lines that are queued or being written

	wake, closing, closed chan struct{}
	// torn is set if only a part of the last line was written, as on a full disk.
	torn bool
}

// logEntry is a line, and the number of lines that were dropped after it.
type logEntry struct {
	line    []byte
	dropped int
}

// NewLogQueue starts to pass lines on. notice makes the line that reports a loss.
func NewLogQueue(to io.Writer, notice func(lost int) []byte) *LogQueue {
	q := &LogQueue{to: to, notice: notice, wake: make(chan struct{}, 1), closing: make(chan struct{}), closed: make(chan struct{})}
	go q.run()
	return q
}

// Write queues a line, or drops it if the queue is full.
func (q *LogQueue) Write(line []byte) (int, error) {
	q.mu.Lock()
	if q.size+len(line) <= logCapacity {
		q.size += len(line)
		q.entries = append(q.entries, logEntry{line: bytes.Clone(line)})
	} else {
		if len(q.entries) == 0 {
			q.entries = append(q.entries, logEntry{})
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

// Close writes the queued lines, but gives up on a reader that does not take them.
func (q *LogQueue) Close() {
	close(q.closing)
	select {
	case <-q.closed:
	case <-time.After(logCloseTimeout):
	}
}

func (q *LogQueue) run() {
	defer close(q.closed)
	var retry <-chan time.Time
	for unreported := 0; ; {
		select {
		case <-q.wake:
		case <-retry:
		case <-q.closing:
			q.flush(unreported)
			return
		}
		if unreported = q.flush(unreported); unreported > 0 {
			retry = time.After(noticeInterval)
		}
	}
}

// flush writes the queued lines, with a notice wherever lines are missing. It takes
// and returns the number of lost lines that no notice has reported yet.
func (q *LogQueue) flush(unreported int) int {
	q.mu.Lock()
	entries := q.entries
	q.entries = nil
	q.mu.Unlock()

	for i, e := range entries {
		unreported = q.reportLoss(unreported) + e.dropped
		if len(e.line) > 0 && !q.write(e.line) {
			q.lost.Add(1)
			unreported++
		}
		entries[i].line = nil
		q.mu.Lock()
		q.size -= len(e.line)
		q.mu.Unlock()
	}
	return q.reportLoss(unreported)
}

// reportLoss writes the notice of a loss, and returns the number of lines still to report.
func (q *LogQueue) reportLoss(lost int) int {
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
