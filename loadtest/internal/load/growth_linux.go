package load

import (
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// sizes returns a node of the usual size, and then three that have ten times the
// rules, the stale records and the pods. The pods come last, because the kernel
// takes a while to free so many namespaces.
func (b *bench) sizes() []spec {
	sizes := slices.Repeat([]spec{b.usual(aws, min(b.Connections, b.Pods))}, 4)
	sizes[1].rules *= 10
	sizes[2].staleRecords *= 10
	sizes[3].pods *= 10
	return sizes
}

func (s spec) String() string {
	return fmt.Sprintf("%d pods, %d rules, %d stale", s.pods, s.rules, s.staleRecords)
}

func growth(b *bench) {
	var subjects []*subject
	for _, s := range b.sizes() {
		n := b.newNode(s)
		subjects = append(subjects, n.subject(s.String(), n.calls(credentials())))
	}
	b.interleave(subjects, 0)
	b.compare(subjects, perSecond(), nil)
	b.compare(subjects, cpuPerRequest(), nil)
}

// alone ends a node as soon as it has been measured. The lab's nodes share one table
// of mounts, so each proxy would otherwise read past the other nodes' pods.
func (b *bench) alone(s spec, measure func(*node)) { b.apart(func() { measure(b.newNode(s)) }) }

// apart ends all that f has started when it returns.
func (b *bench) apart(f func()) {
	outer := b.t
	defer func() { b.t = outer }()
	if err := lab.Run(func(t lab.T) {
		b.t = t
		f()
	}); err != nil {
		outer.Fatalf("%v", err)
	}
}

// mostStarts bounds the rounds of start, each of which enters and cleans every pod.
const mostStarts = 3

// start times a proxy that finds its pods running, and has never entered them.
func start(b *bench) {
	aims := []*Aim{atMost(500), nil, nil, atMost(4000)}
	for i, s := range b.sizes() {
		var ready, served, peak []float64
		b.alone(s, func(n *node) {
			// A restart finds the old policy file. The proxy would wait 50 ms for a new file to settle.
			n.config.Policy = ""
			for range min(b.Rounds, mostStarts) {
				n.proxy.Stop()
				n.lab.CLI("intercept", "remove").MustOutput()
				began := time.Now()
				n.proxy = n.lab.LaunchProxy(n.config)
				n.poll(5*time.Millisecond, n.proxy.CheckReady)
				ready = append(ready, milliseconds(time.Since(began)))
				for number, pod := range n.pods {
					credentials().request(n, pod, identityOf(number))
				}
				served = append(served, milliseconds(time.Since(began)))
				peak = append(peak, mebibytes(n.proxy.PeakMemory()))
				b.tick()
			}
		})
		b.record("until ready, ms", s.String(), ready, nil, nil)
		b.record("until every pod is served, ms", s.String(), served, nil, aims[i])
		b.record("peak resident memory, MiB", s.String(), peak, nil, nil)
	}
}

// poll waits until check passes. [lab.Eventually] backs off, which would add up to
// half as much again to the time that is being measured.
func (n *node) poll(interval time.Duration, check func() error) {
	deadline := time.Now().Add(lab.Patience)
	for err := check(); err != nil; err = check() {
		if !n.proxy.Running() || time.Now().After(deadline) {
			n.t.Fatalf("%v", err)
		}
		time.Sleep(interval)
	}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// podsPerRound is how many new pods each round times.
const podsPerRound = 3

func newPod(b *bench) {
	sizes := b.sizes()
	for _, s := range []spec{sizes[0], sizes[len(sizes)-1]} {
		var entries, requests []float64
		b.alone(s, func(n *node) {
			for range b.Rounds {
				for range podsPerRound {
					entry, request := n.timeNewPod()
					entries, requests = append(entries, milliseconds(entry)), append(requests, milliseconds(request))
					time.Sleep(b.Duration / 4) // for the node to be done with the pod's end
				}
				b.tick()
			}
		})
		// A runtime takes 60 ms or more from the mount to the pod's first instruction.
		b.record("from its mount until it is entered, ms", s.String(), entries, nil, atMost(20))
		b.record("then its token and credentials, ms", s.String(), requests, nil, nil)
	}
}

// timeNewPod starts a pod, which asks as soon as it has been entered, and then ends.
func (n *node) timeNewPod() (entry, request time.Duration) {
	pod := n.cluster.StartPod(n.nextPod(), lab.Unmounted())
	defer pod.Delete()
	began := time.Now()
	pod.MountAt(pod.NetnsPath)
	n.poll(100*time.Microsecond, pod.CheckEntered)
	entry = time.Since(began)
	credentials().request(n, pod.Pod, pod.Object.Namespace)
	return entry, time.Since(began) - entry
}

// repair flushes a pod's rules as soon as they are back, which is the slowest case.
func repair(b *bench) {
	n := b.newNode(b.usual(aws, 1))
	pod := n.calls(credentials())[0].pod
	var times []float64
	for range b.Rounds {
		pod.EditRules((*nftables.Conn).FlushRuleset)
		began := time.Now()
		n.poll(time.Millisecond, func() error {
			_, err := pod.Nftables().ListTableOfFamily("imds-proxy", nftables.TableFamilyIPv4)
			return err
		})
		times = append(times, milliseconds(time.Since(began)))
		b.tick()
	}
	b.note("from a flush until the rules are back, ms", "most in a round", slices.Max(times), atMost(1000))
}
