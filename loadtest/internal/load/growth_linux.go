package load

import (
	"fmt"
	"slices"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// sizes returns a node of the usual size, and then three that have ten times
// the pods, the rules and the stale records.
func (b *bench) sizes() []spec {
	sizes := slices.Repeat([]spec{b.usual(aws, min(b.Connections, b.Pods))}, 4)
	sizes[1].pods *= 10
	sizes[2].rules *= 10
	sizes[3].staleRecords *= 10
	return sizes
}

func (s spec) String() string {
	return fmt.Sprintf("%d pods, %d rules, %d stale", s.pods, s.rules, s.staleRecords)
}

func growth(b *bench) {
	var nodes []*node
	var subjects []*subject
	for _, s := range b.sizes() {
		n := b.newNode(s)
		nodes, subjects = append(nodes, n), append(subjects, n.subject(s.String(), n.calls(credentials())))
	}
	b.interleave(subjects, 0)
	b.compare(subjects, perSecond(), nil)
	b.compare(subjects, cpuPerRequest(), nil)

	for i, n := range nodes {
		b.note("peak resident memory, MiB", subjects[i].name, mebibytes(n.proxy.PeakMemory()), nil)
	}
}

// mostStarts bounds the rounds of start, each of which enters and cleans every pod.
const mostStarts = 3

// start times a proxy that finds its pods running, and has never entered them.
func start(b *bench) {
	aims := []*Aim{atMost(500), atMost(4000), nil, nil}
	for i, s := range b.sizes() {
		n := b.newNode(s)
		var ready, served []float64
		for range min(b.Rounds, mostStarts) {
			n.proxy.Stop()
			n.lab.CLI("intercept", "remove").MustOutput()
			began := time.Now()
			n.proxy = n.lab.LaunchProxy(n.config)
			// WaitReady backs off, and so would add up to 100 ms.
			for n.proxy.Running() && n.proxy.CheckReady() != nil && time.Since(began) < lab.Patience {
				time.Sleep(5 * time.Millisecond)
			}
			n.proxy.WaitReady()
			ready = append(ready, milliseconds(time.Since(began)))
			for number, pod := range n.pods {
				credentials().request(n, pod, identityOf(number))
			}
			served = append(served, milliseconds(time.Since(began)))
			b.tick()
		}
		b.record("until ready, ms", s.String(), ready, nil, nil)
		b.record("until every pod has had its credentials, ms", s.String(), served, nil, aims[i])
	}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// podsPerRound is how many new pods give a round its median.
const podsPerRound = 3

// newPod compares a new pod's wait on the usual node, and among ten times the pods.
func newPod(b *bench) {
	var nodes []*node
	for _, s := range b.sizes()[:2] {
		nodes = append(nodes, b.newNode(s))
	}
	waits := make([][]float64, len(nodes))
	for range b.Rounds {
		round := make([][]float64, len(nodes))
		for range podsPerRound {
			for i, n := range nodes {
				round[i] = append(round[i], milliseconds(n.timeNewPod()))
				time.Sleep(b.Duration / 4) // for the node to be done with the pod's end
			}
		}
		for i := range nodes {
			waits[i] = append(waits[i], spreadOf(round[i]).Median)
		}
		b.tick()
	}
	for i, aim := range []*Aim{nil, atMost(1.2)} {
		b.record("token and credentials, ms", fmt.Sprint(len(nodes[i].pods), " pods"), waits[i], waits[0], aim)
	}
}

// timeNewPod is how long a pod that has just been entered waits for its token and
// credentials. The pod then ends.
func (n *node) timeNewPod() time.Duration {
	pod := n.cluster.StartPod(n.nextPod())
	defer pod.Delete()
	began := time.Now()
	credentials().request(n, pod.Pod, pod.Object.Namespace)
	return time.Since(began)
}
