package podnet

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestRequestsWaitForTheLastEntryButNotForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Priority
		wantWait := func(want time.Duration) {
			t.Helper()
			start := time.Now()
			if p.Yield(); time.Since(start) != want {
				t.Errorf("a request waited for %v, want %v", time.Since(start), want)
			}
		}
		wantWait(0)

		p.begin()
		p.begin()
		time.AfterFunc(time.Millisecond, p.end)
		time.AfterFunc(5*time.Millisecond, p.end)
		wantWait(5 * time.Millisecond)
		wantWait(0)

		p.begin()
		wantWait(yieldTimeout)
	})
}
