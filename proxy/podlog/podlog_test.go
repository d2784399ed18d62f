package podlog

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/imds-proxy/imds-proxy/providers"
)

func withLog(t *testing.T, test func(*testing.T, *zap.Logger, *observer.ObservedLogs, prometheus.Counter)) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		leftOut := prometheus.NewCounter(prometheus.CounterOpts{Name: "left_out"})
		test(t, Limit(zap.New(core), leftOut), logs, leftOut)
	})
}

func podIn(namespace string, number int) providers.Caller {
	return providers.Caller{Namespace: namespace, Pod: fmt.Sprint("pod-", number), UID: fmt.Sprint(namespace, number)}
}

func TestAllLinesOfOnePodStayUnderTwoASecondAndTheRestAreCounted(t *testing.T) {
	withLog(t, func(t *testing.T, log *zap.Logger, logs *observer.ObservedLogs, leftOut prometheus.Counter) {
		const each = 6000
		var flood sync.WaitGroup
		for _, logger := range []*zap.Logger{log, log.Named("audit").With(zap.String("a", "b"))} {
			flood.Go(func() {
				for i := range each {
					logger.Warn("refused", zap.Int("count", 3), CausedBy(podIn("shop", 0)))
					if time.Sleep(10 * time.Millisecond); i%1000 == 999 {
						time.Sleep(time.Duration(i) * 5 * time.Millisecond) // the burst comes back
					}
				}
			})
		}
		flood.Wait()
		_ = log.Sync()

		lines := logs.All()
		for i := 9; i < len(lines); i++ {
			if window := lines[i].Time.Sub(lines[i-9].Time); window <= 5*time.Second {
				t.Fatalf("ten lines came in %v", window)
			}
		}
		var counted, refusals int64
		for _, notice := range logs.FilterMessage("log lines left out").FilterField(zap.String("pod", "pod-0")).All() {
			counted += notice.ContextMap()["count"].(int64)
			refusals += notice.ContextMap()["events"].(map[string]int64)["refused"]
		}
		missing := int64(2*each - logs.FilterMessage("refused").Len())
		if counted != missing || refusals != 3*missing || testutil.ToFloat64(leftOut) != float64(missing) {
			t.Errorf("%d lines are missing; the notices count %d with %d refusals, and the metric %v", missing, counted, refusals, testutil.ToFloat64(leftOut))
		}
	})
}

func TestANamespaceIsBoundInLinesAndBytesAndHidesNothingThatMustBeKept(t *testing.T) {
	for _, size := range []int{0, 8 * lineBytes} {
		withLog(t, func(t *testing.T, log *zap.Logger, logs *observer.ObservedLogs, _ prometheus.Counter) {
			const seconds = 200
			text := zap.String("cause", strings.Repeat("a", size))
			for range seconds {
				for i := range 250 {
					log.Warn("flood", text, CausedBy(podIn("hog", i)))
				}
				time.Sleep(time.Second)
			}
			cost := logs.Len() + logs.FilterMessage("flood").Len()*size/lineBytes
			if cost > tenantBurst+seconds*tenantRate {
				t.Errorf("with %d bytes each, the namespace wrote as much as %d lines", size, cost)
			}
			log.Info("wanted", KeptFor(podIn("hog", 0)))
			log.Info("wanted", CausedBy(podIn("quiet", 0)))
			log.Info("wanted")
			if written := logs.FilterMessage("wanted").Len(); written != 3 {
				t.Errorf("%d of 3 lines were written", written)
			}
		})
	}
}

func TestTheStartOfAFullNodeInOneNamespaceLosesNoLine(t *testing.T) {
	withLog(t, func(t *testing.T, log *zap.Logger, logs *observer.ObservedLogs, _ prometheus.Counter) {
		for i := range 250 * podBurst {
			log.Debug("is below the level, and costs nothing", CausedBy(podIn("shop", i%250)))
			log.Info("credential served", zap.String("identity", strings.Repeat("a", 400)), CausedBy(podIn("shop", i%250)))
		}
		if logs.Len() != 250*podBurst {
			t.Errorf("%d lines were written", logs.Len())
		}
	})
}
