package load

import (
	"slices"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

func googleToken() workload {
	return workload{cloud: none, request: func(n *node, pod *lab.Pod, identity string) traffic.Request {
		reply := pod.Read(lab.GoogleTokenPath, lab.GoogleHeader)
		n.expect(pod, n.federation.HolderIn(reply), emulator.GoogleEmail(identity))
		return traffic.Request{Path: lab.GoogleTokenPath, Headers: []string{lab.GoogleHeader}, Want: accessTokenIn(reply)}
	}}
}

// federatedSpeed sends the same request for AWS credentials to both kinds of node.
func federatedSpeed(b *bench) {
	home, federating := b.newNode(b.usual(aws, b.Connections)), b.newNode(b.usual(none, b.Connections))
	subjects := []*subject{
		home.subject("AWS as the home cloud", home.calls(credentials())),
		federating.subject("AWS, federated", federating.calls(credentials())),
		federating.subject("Azure, federated", federating.calls(azureToken())),
		federating.subject("Google, federated", federating.calls(googleToken())),
	}
	b.interleave(subjects, 0)
	b.compare(subjects, perSecond(), atLeast(0.95))
	b.compare(subjects, cpuPerRequest(), nil)
}

// federatedMemory gives each pod one connection. On the second node, every pod
// has fetched from all three clouds, and then a third of them keep each one busy.
func federatedMemory(b *bench) {
	peak := func(c cloud, workloads ...workload) float64 {
		n := b.newNode(b.usual(c, b.Pods))
		var calls []call
		for i, w := range workloads {
			all := n.calls(w)
			calls = slices.Concat(calls, all[i*len(all)/len(workloads):(i+1)*len(all)/len(workloads)])
		}
		b.sustain(calls, b.Duration*time.Duration(b.Rounds), 0)
		n.proxy.Metrics() // as Prometheus would
		return mebibytes(n.proxy.PeakMemory())
	}
	const measure = "peak resident memory, MiB"
	one, three := peak(aws, credentials()), peak(none, credentials(), azureToken(), googleToken())
	b.note(measure, "AWS as the home cloud", one, nil)
	b.note(measure, "three federated clouds", three, nil)
	b.note(measure, "the difference", three-one, atMost(3))
}
