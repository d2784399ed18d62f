// Package traffic sends requests as fast as they are answered, or at a fixed
// rate, and checks every reply. It never retries.
//
// It shares its cores with the server under test, so it is much lighter than
// an http.Client: a slow client would make all servers look alike.
package traffic

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// replyTimeout is about how long a reply may take.
const replyTimeout = 10 * time.Second

// Conn is a connection to the server.
type Conn interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
}

// Client is one connection's worth of traffic.
type Client struct {
	Dial    func() (Conn, error)
	Request Request
	// NextPath, if set, gives the path of each request in place of Request.Path.
	NextPath func() string
}

// Result is what happened in a run.
type Result struct {
	Answered int // with the right reply
	Limited  int // with 429
	Failed   int
	Err      error // the first failure
	Elapsed  time.Duration

	latency *hdrhistogram.Histogram
}

// PerSecond is the rate of right replies.
func (r Result) PerSecond() float64 { return float64(r.Answered) / r.Elapsed.Seconds() }

// Latency is a percentile, such as 99, of the time that right replies took.
func (r Result) Latency(percentile float64) time.Duration {
	return time.Duration(r.latency.ValueAtPercentile(percentile))
}

func newResult() Result {
	return Result{latency: hdrhistogram.New(int64(time.Microsecond), int64(time.Minute), 2)}
}

// Run sends until ctx ends. With a rate, the clients together send that many
// requests a second; without, each sends as soon as it has its last reply.
// Each sends at least once.
func Run(ctx context.Context, clients []Client, rate int) Result {
	start := time.Now()
	results := make([]Result, len(clients))
	var running sync.WaitGroup
	for i, client := range clients {
		pace := schedule{due: start}
		if rate > 0 {
			gap := time.Second / time.Duration(rate)
			pace = schedule{due: start.Add(gap * time.Duration(i)), interval: gap * time.Duration(len(clients))}
		}
		running.Go(func() { results[i] = client.run(ctx, pace) })
	}
	running.Wait()

	total := newResult()
	total.Elapsed = time.Since(start)
	for _, r := range results {
		total.Answered += r.Answered
		total.Limited += r.Limited
		total.Failed += r.Failed
		total.latency.Merge(r.latency)
		if total.Err == nil {
			total.Err = r.Err
		}
	}
	return total
}

// RunFor is [Run] for a fixed time.
func RunFor(duration time.Duration, clients []Client, rate int) Result {
	ctx, cancel := context.WithTimeout(context.Background(), duration)
	defer cancel()
	return Run(ctx, clients, rate)
}

func (c Client) run(ctx context.Context, pace schedule) Result {
	result := newResult()
	session := newSession(c)
	defer session.hangUp()
	for sent := 0; pace.wait(ctx) || sent == 0; sent++ {
		start := time.Now()
		switch err := session.exchange(start); {
		case err == nil:
			result.Answered++
			_ = result.latency.RecordValue(int64(pace.latency(time.Since(start)))) // fails only past a minute
		case errors.Is(err, errLimited):
			result.Limited++
		default:
			result.Failed++
			if result.Err == nil {
				result.Err = err
			}
			if !errors.Is(err, errWrong) {
				session.hangUp()
			}
		}
	}
	return result
}

// schedule paces one client. Without an interval it never waits.
type schedule struct {
	due      time.Time
	interval time.Duration
	backlog  time.Duration // how long the next request would have queued
}

func (s *schedule) wait(ctx context.Context) bool {
	if s.interval > 0 {
		select {
		case <-time.After(time.Until(s.due)):
		case <-ctx.Done():
		}
		s.due = s.due.Add(s.interval)
	}
	return ctx.Err() == nil
}

// latency charges a request for the time that it queued behind slow ones, so
// that a stall counts for every request that fell due during it. Reading the
// clock instead would also charge the server for our own late timers.
func (s *schedule) latency(took time.Duration) time.Duration {
	if s.interval == 0 {
		return took
	}
	took += s.backlog
	s.backlog = max(0, took-s.interval)
	return took
}
