package load

import (
	"slices"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

func mebibytes(bytes int) float64 { return float64(bytes) / (1 << 20) }

func memory(b *bench) {
	for _, c := range []struct {
		name string
		workload
	}{{"on AWS", credentials()}, {"on Azure", azureToken()}} {
		n := b.newNode(b.usual(c.cloud, b.Pods))
		b.sustain(n.calls(c.workload), b.Duration*time.Duration(b.Rounds), 0)
		n.proxy.Metrics() // as Prometheus would
		b.note("peak resident memory, MiB", c.name, mebibytes(n.proxy.PeakMemory()), atMost(33))
	}
}

// upstream counts calls during one session's lifetime, which stands for an
// hour: renewal is timed as a share of the lifetime.
func upstream(b *bench) {
	s := b.usual(aws, 250)
	s.session = b.Session
	n := b.newNode(s)

	calls := n.calls(credentials())
	for i, c := range calls {
		calls[i].request.Want = `"Success"` // the keys change with each renewal
		calls = append(calls, call{c.pod, 1, instanceID().request(n, c.pod, "")})
	}
	n.aws.STS.ResetCalls()
	n.aws.IMDS.ResetCalls()
	requests := n.apiRequests()
	answered := b.sustain(calls, b.Session, b.Rate)

	const measure = "calls in a session's lifetime"
	b.note(measure, "pods to the proxy", float64(answered), nil)
	b.note(measure, "to STS, an identity", float64(n.aws.STS.Count(""))/identities, atMost(3))
	b.note(measure, "to the metadata service", float64(n.aws.IMDS.Count("")), nil)
	b.note(measure, "to the API server", float64(n.apiRequests()-requests), atMost(0))
}

// upgrade counts calls from the start of a successor until every pod has asked it.
func upgrade(b *bench) {
	const measure = "calls for credentials"
	for _, w := range []workload{credentials(), azureToken()} {
		n := b.newNode(b.usual(w.cloud, identities))
		n.calls(w)
		name, count := "to STS", func() int { return n.aws.STS.Count("") }
		if w.cloud == azure {
			name, count = "to Azure's token endpoint", func() int { return n.azure.IMDS.Count("oauth2/token") }
		}
		var calls []float64
		for range b.Rounds {
			before, old := count(), n.proxy
			n.proxy = n.lab.StartProxy(n.config)
			old.Stop()
			n.calls(w)
			calls = append(calls, float64(count()-before))
			b.tick()
		}
		b.note(measure, name+", most in a round", slices.Max(calls), atMost(0))
	}
}

func idle(b *bench) {
	n := b.newNode(b.usual(aws, identities))
	n.calls(credentials())
	// Start-up ends with collecting its garbage and, after five seconds, a second check
	// of the fence. Later checks show with an --idle of some minutes.
	time.Sleep(min(b.Idle, 6*time.Second))

	cloudCalls := func() int { return len(slices.Concat(n.aws.IMDS.Calls(), n.aws.STS.Calls())) }
	cpu, requests, calls := lab.CPUTime(b.t, n.proxy.PID()), n.apiRequests(), cloudCalls()
	for range b.Rounds {
		time.Sleep(b.Idle / time.Duration(b.Rounds))
		b.tick()
	}
	used := lab.CPUTime(b.t, n.proxy.PID()) - cpu
	b.note("share of a core, %", proxyName, 100*used.Seconds()/b.Idle.Seconds(), atMost(0.05))
	b.note("calls in "+b.Idle.String(), "to the API server", float64(n.apiRequests()-requests), atMost(0))
	b.note("calls in "+b.Idle.String(), "to the cloud", float64(cloudCalls()-calls), nil)
}
