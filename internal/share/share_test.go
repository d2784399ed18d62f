package share

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestAKeyThatHasUsedUpItsShareDelaysNoOther(t *testing.T) {
	for limit, want := range map[Limit]error{{InFlight: 2}: context.DeadlineExceeded, {PerSecond: 0.1, Burst: 2}: ErrUsedUp} {
		synctest.Test(t, func(t *testing.T) {
			table := NewTable[string](limit)
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			for _, key := range []string{"loud", "loud", "quiet"} {
				if _, err := table.Take(ctx, key); err != nil {
					t.Errorf("%+v, %s: %v", limit, key, err)
				}
			}
			if _, err := table.Take(ctx, "loud"); !errors.Is(err, want) {
				t.Errorf("%+v: the third got %v", limit, err)
			}
		})
	}
}

func TestTenantsTakeTurnsInAQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		queue, start := NewQueue(10, 1), time.Now()
		var flood sync.WaitGroup
		for range 100 {
			flood.Go(func() { _ = queue.Wait(t.Context(), "loud") })
		}
		synctest.Wait()
		if err := queue.Wait(t.Context(), "quiet"); err != nil || time.Since(start) != 200*time.Millisecond {
			t.Errorf("the quiet tenant waited %v: %v", time.Since(start), err)
		}
		if flood.Wait(); time.Since(start).Round(time.Millisecond) != 10*time.Second {
			t.Errorf("101 turns at ten a second took %v", time.Since(start))
		}
	})
}

func TestOnlyIdleSharesAreForgotten(t *testing.T) {
	for limit, kept := range map[Limit]bool{{}: false, {PerSecond: 1}: false, {PerSecond: 0.01}: true} {
		synctest.Test(t, func(t *testing.T) {
			table := NewTable[string](limit)
			release, _ := table.Take(t.Context(), "done")
			release()
			_, _ = table.Take(t.Context(), "in flight")
			time.Sleep(5 * time.Second)
			if table.Rate("new"); table.shares.Contains("done") != kept || !table.shares.Contains("in flight") {
				t.Errorf("%+v: holds %q", limit, table.shares.Keys())
			}
		})
	}
}
