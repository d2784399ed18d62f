package cache

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// minRenewalGap stops a spin when the upstream keeps returning a value that
	// is about to expire.
	minRenewalGap = 500 * time.Millisecond
	maxBackoff    = 2 * time.Minute
	// maxRetryAfter keeps one absurd header from ending an identity's renewal.
	maxRetryAfter = 5 * time.Minute
	// holdOffSpread keeps the nodes that got one Retry-After from returning together.
	holdOffSpread = 1.2
)

// HalfLife returns when to renew a value that was just fetched. Its jitter
// runs early, so that more than half of the value's life is always left.
func HalfLife(expires time.Time) time.Time {
	return time.Now().Add(between(0.45, 0.5, time.Until(expires)))
}

// MaxRetryDelay is how long a failure with this Retry-After may be remembered.
func MaxRetryDelay(retryAfter time.Duration) time.Duration {
	return time.Duration(holdOffSpread * float64(min(retryAfter, maxRetryAfter)))
}

// backOff remembers a failure. A caller with nothing to be served may try again
// within seconds; the background, which nobody waits for, backs off further.
func (c *Cache[K, V]) backOff(e *entry[K, V], err error, now time.Time) {
	e.err, e.failedAt = err, now
	e.failures++
	var asked time.Duration
	refusal, worded := errors.AsType[*providers.Refusal](err)
	if worded {
		asked = between(1/holdOffSpread, 1, MaxRetryDelay(refusal.RetryAfter))
	}
	remembered := 4 * c.cfg.FailureTTL
	if c.cfg.TransientTTL > 0 && (!worded || refusal.Reason != providers.ReasonCredentialRefused) {
		remembered = c.cfg.TransientTTL
	}
	pause := c.cfg.FailureTTL << min(e.failures-1, 16)
	e.askAgain = now.Add(max(asked, between(0.75, 1, min(pause, remembered))))
	e.tryAgain = now.Add(max(asked, between(0.5, 1, min(pause, maxBackoff))))
	// A renewal that failed is retried for as long as the value lasts.
	e.used = true
}

// schedule does what is due for an entry, or sets its timer. The lock is held.
func (c *Cache[K, V]) schedule(e *entry[K, V], now time.Time) {
	if e.place == nowhere || e.flight != nil {
		return
	}
	valid := e.valid(now)
	if !valid {
		var none V
		e.value, e.hasValue = none, false
	}
	renewable := valid && !e.renews.wall.IsZero()
	switch {
	case e.place == lingering && valid && !e.lingers.passed(now):
		c.arm(e, e.lingers.left(now))
	case e.place == lingering:
		c.remove(e)
	case renewable && !e.renews.passed(now):
		c.arm(e, e.renews.left(now))
	case renewable && (e.place == retained || e.used), !valid && e.place == retained:
		if wait := max(e.tryAgain.Sub(now), e.fetched.Add(minRenewalGap).Sub(now)); wait > 0 {
			c.arm(e, wait)
		} else {
			c.start(e, now, func() {})
		}
	case valid && !e.expires.wall.IsZero():
		e.dormant = renewable
		c.arm(e, e.expires.left(now))
	case !valid && e.err == nil:
		c.remove(e)
	}
}

func (c *Cache[K, V]) arm(e *entry[K, V], wait time.Duration) {
	if e.timer != nil {
		e.timer.Reset(wait)
		return
	}
	e.timer = time.AfterFunc(wait, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.schedule(e, time.Now())
	})
}

// between returns a random part of d, from low to high.
func between(low, high float64, d time.Duration) time.Duration {
	return time.Duration((low + (high-low)*rand.Float64()) * float64(d))
}
