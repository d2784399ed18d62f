package load

import (
	"fmt"
	"slices"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

// contest is a node's proxy between its references, net/http first.
func (b *bench) contest(w workload) []*subject {
	n := b.newNode(b.usual(w.cloud, b.Connections))
	calls := n.calls(w)
	return slices.Insert(b.references(calls), 1, n.subject(proxyName, calls))
}

func throughput(workloadOf func() workload, aim float64) func(*bench) {
	return func(b *bench) {
		w := workloadOf()
		subjects := b.contest(w)
		if w.onePod {
			for _, s := range subjects {
				s.generator = func() traffic.Result { return b.sendFromInside(s.calls[0]) }
			}
		}
		b.interleave(subjects, 0)
		b.compare(subjects, perSecond(), atLeast(aim))
		b.compare(subjects, cpuPerRequest(), nil)
	}
}

func latency(b *bench) {
	subjects := b.contest(credentials())
	b.interleave(subjects, b.Rate)
	for _, p := range []float64{50, 99, 99.9} {
		b.compare(subjects, percentile(p), nil)
	}
}

// quietRate is what the quiet pod sends a second: half of a pod's limit, and
// enough for a 99th percentile.
const quietRate = 500

// floodConnections is how many connections a flooding pod keeps busy.
const floodConnections = 64

// floodHeadStart is how many requests a flood sends before the measuring
// starts: more than the burst that the rate limit allows.
const floodHeadStart = 1500

func neighbour(b *bench) {
	s := b.usual(aws, 2)
	s.limited = true
	n := b.newNode(s)
	calls := n.calls(credentials())
	quiet, noisy := calls[:1], calls[1]
	alone, crowded := n.subject("quiet node", quiet), n.subject("beside a flood", quiet)
	requests := func() float64 { return n.proxy.Metric("imds_proxy_requests_total") }
	crowded.during = func() func() {
		before := requests()
		cmd := helper(noisy.pod.Namespace, sendHelper, sending{noisy.request, floodConnections, lab.Patience + b.Duration})
		if err := cmd.Start(); err != nil {
			b.t.Fatalf("start the flood: %v", err)
		}
		lab.Eventually(b.t, func() error {
			if sent := requests() - before; sent < floodHeadStart {
				return fmt.Errorf("the flood has sent only %v requests", sent)
			}
			return nil
		})
		return func() {
			_ = cmd.Process.Kill()
			_ = cmd.Wait()
		}
	}
	subjects := []*subject{alone, crowded}
	b.interleave(subjects, quietRate)
	b.compare(subjects, percentile(50), nil)
	b.compare(subjects, percentile(99), atMost(3))
}
