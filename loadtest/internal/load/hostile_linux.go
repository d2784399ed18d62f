package load

import (
	"context"
	"sync"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/hostile"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/providers"
)

// mostSieges bounds the rounds of hostile, whose turns are long.
const mostSieges = 5

func hostileNamespace(b *bench) {
	// By default a turn is then over a second, so each has a status and a scrape in it.
	b.Rounds, b.Duration = min(b.Rounds, mostSieges), 3*b.Duration
	for _, home := range hostile.Homes() {
		b.apart(func() { b.besiege(home) })
	}
}

// besiege takes the usual latency on a twin of the node, because a team's file goes on making
// work between turns. The twin is also timed during a siege of the other, which shows how much
// of the delay comes from sharing the machine.
func (b *bench) besiege(home providers.CloudName) {
	forgers := min(b.Pods, hostile.Forgers)
	twin, n := hostile.NewNode(b.t, home, forgers), hostile.NewNode(b.t, home, forgers)
	usual, crowded := quietSubject("quiet node", twin), quietSubject("beside a hostile namespace", n)
	control := &subject{name: "quiet node, meanwhile", pid: usual.pid, calls: usual.calls}
	streams := n.Streams()
	n.AddTemplates()
	n.AwaitTemplates()
	crowded.during = func() func() { return b.startSiege(n, streams) }
	control.during = crowded.during

	subjects := []*subject{usual, crowded, control}
	requests := n.Proxy.Metric("imds_proxy_requests_total")
	b.interleave(subjects, quietRate)
	on := ", home cloud " + string(home)
	median, tail := percentile(50), percentile(99)
	median.name, tail.name = median.name+on, tail.name+on
	b.compare(subjects, median, nil)
	b.compare(subjects, tail, atMost(2))
	b.note("peak resident memory, MiB"+on, crowded.name, mebibytes(n.Proxy.PeakMemory()), atMost(96))

	// A busy machine starves the hostile pods, which would flatter the proxy.
	requests = n.Proxy.Metric("imds_proxy_requests_total") - requests
	for _, t := range crowded.turns {
		requests -= float64(t.Answered)
	}
	b.note("requests a second"+on, "of the hostile pods", requests/(4*float64(b.Rounds)*b.Duration.Seconds()), nil)
}

func quietSubject(name string, n *hostile.Node) *subject {
	pod, request := n.StartQuietPod(0), hostile.AzureToken("usual")
	request.Want = accessTokenIn(pod.Read(request.Path, request.Headers...))
	return &subject{name: name, pid: n.Proxy.PID(), calls: []call{{pod, 1, request}}}
}

// startSiege returns after the length of a turn, when the first bursts are over. The hostile
// pods and the operator's commands yield the cores, so that the quiet pod waits only for the proxy.
func (b *bench) startSiege(n *hostile.Node, streams []hostile.Stream) (stop func()) {
	cmd := helper(n.Node, siegeHelper, siege{streams, lab.Patience + 2*b.Duration})
	if err := lab.WhenIdle(cmd.Start); err != nil {
		b.t.Fatalf("start the hostile pods: %v", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	b.t.Cleanup(cancel)
	var watching sync.WaitGroup
	var err error
	watching.Go(func() { err = n.Watch(ctx, func(cmd *lab.Cmd) error { return lab.WhenIdle(cmd.Run) }) })
	time.Sleep(b.Duration)
	return func() {
		cancel()
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if watching.Wait(); err != nil {
			b.t.Fatalf("%v", err)
		}
	}
}
