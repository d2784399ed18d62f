package lifecycle

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff is an exponential back-off with jitter.
type Backoff struct {
	// First is the longest delay after one failure. It doubles with each further failure, up to Max.
	First, Max time.Duration
}

// Delay says how long to wait after a number of failures in a row. It picks from the
// upper half of the delay, so that nodes which failed together do not retry together.
func (b Backoff) Delay(failures int) time.Duration {
	delay := b.First
	for ; failures > 1 && delay < b.Max; failures-- {
		delay *= 2
	}
	delay = min(delay, b.Max)
	return delay - rand.N(delay/2+1)
}

// Retry calls attempt until it succeeds or ctx ends, and reports whether it succeeded.
// It calls failed only for an error that differs from the last, which keeps the log short.
func Retry(ctx context.Context, maxDelay time.Duration, attempt func() error, failed func(error)) bool {
	backoff := Backoff{First: 100 * time.Millisecond, Max: maxDelay}
	var last string
	for failures := 1; ; failures++ {
		err := attempt()
		if err == nil || ctx.Err() != nil {
			return err == nil
		}
		if err.Error() != last {
			last = err.Error()
			failed(err)
		}
		if !Sleep(ctx, backoff.Delay(failures)) {
			return false
		}
	}
}
