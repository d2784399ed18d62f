package daemon

import (
	"bytes"
	"io"
	"sync/atomic"
	"time"
)

const (
	// The queue holds all that a full node logs at its start.
	maxQueuedBytes = 1 << 20
	maxQueuedLines = 4096
	// logCloseTimeout is how long Close waits for the reader to take the last lines.
	logCloseTimeout = time.Second
	// noticeInterval is the time between two attempts to write the notice of a loss.
	noticeInterval = time.Second
)

// LogQueue stands between a process and the reader of its log, so that nothing waits for the
// reader. Each write is a line, and never blocks or fails. Lines that do not fit in the queue, or
// cannot be written, are counted. The count is logged once the reader takes lines again.
type LogQueue struct {
	to     io.Writer
	notice func(lost uint64) []byte

	entries     chan logEntry
	queuedBytes atomic.Int64
	// dropped counts the lines that did not fit, and failed those that could not be written.
	dropped, failed atomic.Uint64
	closed          chan struct{}

	// Only run uses these fields. reported counts the lost lines that a notice has reported. torn is
	// set if only a part of the last line was written, as on a full disk.
	reported uint64
	torn     bool
}

// logEntry is a line, and the value of dropped when it was queued. A nil line ends the log.
type logEntry struct {
	line    []byte
	dropped uint64
}

// NewLogQueue starts to pass lines on. notice makes the line that reports a loss.
func NewLogQueue(to io.Writer, notice func(lost uint64) []byte) *LogQueue {
	q := &LogQueue{to: to, notice: notice, entries: make(chan logEntry, maxQueuedLines), closed: make(chan struct{})}
	go q.run()
	return q
}

// Write queues a line, or drops it if the queue is full.
func (q *LogQueue) Write(line []byte) (int, error) {
	if q.queuedBytes.Add(int64(len(line))) <= maxQueuedBytes {
		select {
		case q.entries <- logEntry{bytes.Clone(line), q.dropped.Load()}:
			return len(line), nil
		default:
		}
	}
	q.queuedBytes.Add(-int64(len(line)))
	q.dropped.Add(1)
	return len(line), nil
}

// Lost is the number of lines that never reached the reader.
func (q *LogQueue) Lost() uint64 { return q.dropped.Load() + q.failed.Load() }

// Close writes the queued lines, but gives up on a reader that does not take them.
func (q *LogQueue) Close() {
	go func() { q.entries <- logEntry{dropped: q.dropped.Load()} }()
	select {
	case <-q.closed:
	case <-time.After(logCloseTimeout):
	}
}

func (q *LogQueue) run() {
	defer close(q.closed)
	for {
		var retry <-chan time.Time
		if q.Lost() > q.reported {
			retry = time.After(noticeInterval)
		}
		select {
		case <-retry:
			q.reportLoss(q.Lost())
		case entry := <-q.entries:
			q.reportLoss(entry.dropped + q.failed.Load())
			if entry.line == nil {
				return
			}
			if !q.write(entry.line) {
				q.failed.Add(1)
			}
			q.queuedBytes.Add(-int64(len(entry.line)))
		}
	}
}

// reportLoss writes a notice if more lines have been lost than were already reported.
func (q *LogQueue) reportLoss(lost uint64) {
	if lost > q.reported && q.write(q.notice(lost-q.reported)) {
		q.reported = lost
	}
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
