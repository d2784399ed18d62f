package lifecycle

import (
	"testing"
	"time"
)

func TestADelayDoublesUpToItsMaximumAndIsJittered(t *testing.T) {
	backoff := Backoff{First: time.Second, Max: time.Minute}
	for failures, longest := range map[int]time.Duration{1: time.Second, 2: 2 * time.Second, 6: 32 * time.Second, 7: time.Minute, 1 << 30: time.Minute} {
		seen := map[time.Duration]bool{}
		for range 100 {
			delay := backoff.Delay(failures)
			if seen[delay] = true; delay < longest/2 || delay > longest {
				t.Fatalf("after %d failures the delay is %v, want %v to %v", failures, delay, longest/2, longest)
			}
		}
		if len(seen) < 50 {
			t.Errorf("after %d failures, 100 delays have only %d values", failures, len(seen))
		}
	}
}
