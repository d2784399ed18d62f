package server

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAConnectionIsClosedExactlyWhenItsLatestPhaseRunsOut(t *testing.T) {
	for name, phases := range map[string][]time.Duration{
		"no request comes":                {},
		"it stays idle":                   {answerTimeout, replyTimeout, idleTimeout},
		"a second request trickles":       {answerTimeout, replyTimeout, idleTimeout, RequestTimeout},
		"a slow answer's reply is unread": {answerTimeout, replyTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var w watchdog
				closed, allowance := make(chan time.Time, 1), RequestTimeout
				w.start(allowance, func() { closed <- time.Now() })
				for _, next := range phases {
					time.Sleep(allowance - time.Second)
					allowance = next
					w.allow(allowance)
				}
				if want, got := time.Now().Add(allowance), <-closed; !got.Equal(want) {
					t.Errorf("closed %v late", got.Sub(want))
				}
			})
		})
	}
}
