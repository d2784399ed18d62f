package providers_test

import (
	"fmt"
	"net/http"
	"slices"
	"sync"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

// cacheChecks are about what the cloud sees, and what pods see of its trouble.
var cacheChecks = []check{
	{"fifty first requests cost one call", func(n *node) {
		n.Issuer.Inject(emulator.Fault{Delay: 100 * time.Millisecond})
		var requests sync.WaitGroup
		for range 50 {
			pod := n.Pod("api")
			requests.Go(func() { n.served(pod, "api") })
		}
		requests.Wait()
		n.wantCalls(1)
	}},
	{"a full node of one namespace is served at once, with nothing prefetched", func(n *node) {
		n.Issuer.Inject(emulator.Fault{Path: n.CallPath, Delay: 100 * time.Millisecond})
		var requests sync.WaitGroup
		for i := range 250 {
			name := fmt.Sprint("api", i)
			pod := n.Pod(name)
			requests.Go(func() { n.served(pod, name) })
		}
		requests.Wait()
		n.wantCalls(250)
	}},
	{"a declared pod never waits for the cloud", func(n *node) {
		n.Issuer.Inject(emulator.Fault{Path: n.CallPath, Delay: 2 * time.Second})
		pod := n.Pod("api")
		n.retain(pod, providertest.NewPod(providers.Grant{}))
		const hours = 6
		for range hours * 4 {
			time.Sleep(15 * time.Minute)
			start := time.Now()
			if _, expires := n.served(pod, "api"); time.Since(start) > 0 || time.Until(expires) < 10*time.Minute {
				n.Fatalf("waited %v for a credential with %v left", time.Since(start), time.Until(expires))
			}
		}
		if calls := n.calls(); calls > 3*hours {
			n.Errorf("%d calls in %d hours", calls, hours)
		}
	}},
	{"in an outage a credential is served until it expires, and never after", func(n *node) {
		pod := n.Pod("api")
		n.retain(pod)
		_, expires := n.served(pod, "api")
		n.outage()
		for time.Until(expires) > time.Minute {
			time.Sleep(time.Minute - time.Second)
			n.served(pod, "api")
		}
		time.Sleep(time.Until(expires))
		n.refused(n.ask(pod), providers.ReasonCredentialUnavailable)
		n.Issuer.Heal()
		time.Sleep(30 * time.Second)
		n.served(pod, "api")
	}},
	{"Retry-After is honoured", func(n *node) {
		n.Issuer.Inject(emulator.Fault{Path: n.CallPath, Status: http.StatusTooManyRequests, RetryAfter: time.Minute, Times: 1})
		pod := n.Pod("api")
		for range 59 {
			n.refused(n.ask(pod), providers.ReasonCredentialUnavailable)
			time.Sleep(time.Second)
		}
		n.wantCalls(1)
		time.Sleep(15 * time.Second)
		n.served(pod, "api")
	}},
	{"an identity whose call hangs delays no other", func(n *node) {
		n.Issuer.Inject(emulator.Fault{Path: n.CallPath, Delay: time.Hour, Times: 1})
		n.retain(n.Pod("stuck"))
		start := time.Now()
		if n.served(n.Pod("api"), "api"); time.Since(start) > 0 {
			n.Errorf("waited %v", time.Since(start))
		}
	}},
	{"an identity that is refused costs under two calls a second, whatever its pods ask for", func(n *node) {
		n.Issuer.Inject(emulator.Fault{Path: n.CallPath, Status: http.StatusForbidden, Body: `{"error":"access_denied"}`})
		start := time.Now()
		var pods sync.WaitGroup
		for p := range 80 {
			pod := n.Pod("api")
			pod.Grant.Azure = slices.Clone(pod.Grant.Azure)
			for i := range pod.Grant.Azure {
				pod.Grant.Azure[i].Resources = nil
			}
			pods.Go(func() {
				for i := range 20 {
					n.Ask(func(r *http.Request) providertest.Answer {
						r.URL.RawQuery = fmt.Sprintf("resource=https://%[1]d-%[2]d.example&scopes=https://%[1]d-%[2]d.example", p, i)
						return pod.Send(n, n.Provider, r)
					})
					time.Sleep(500 * time.Millisecond)
				}
			})
		}
		pods.Wait()
		if calls := n.calls(); calls == 0 || float64(calls) >= 2*time.Since(start).Seconds() {
			n.Errorf("%d calls in %v", calls, time.Since(start))
		}
	}},
	{"a namespace whose calls hang delays no other", func(n *node) {
		var loud []*providertest.Pod
		for i := range 300 {
			pod := n.Pod(fmt.Sprint("stuck", i))
			pod.Caller.Namespace = "loud"
			loud = append(loud, pod)
		}
		n.Issuer.Inject(emulator.Fault{Delay: time.Hour})
		n.retain(loud...)
		n.Issuer.Heal()
		if calls := len(n.Issuer.Calls()); calls > 256 {
			n.Errorf("%d calls are in flight", calls)
		}
		start := time.Now()
		if n.served(n.Pod("api"), "api"); time.Since(start) > 0 {
			n.Errorf("waited %v", time.Since(start))
		}
	}},
	{"each pod hears once of each new failure", func(n *node) {
		first, second := n.Pod("api"), n.Pod("api")
		n.outage()
		n.retain(first, providertest.NewPod(providers.Grant{}))
		n.wantFailure(10*time.Minute, first, false)
		n.retain(first, second)
		n.wantFailure(10*time.Minute, second, false)

		n.retain(first)
		n.Issuer.Heal()
		time.Sleep(3 * time.Minute)
		n.outage()
		n.wantFailure(45*time.Minute, first, true)
		n.wantFailure(30*time.Minute, first, false)
	}},
	{"a static caller hears of a failing renewal, and not of its own refusals", func(n *node) {
		static := n.Pod("api")
		n.served(static, "api")
		n.outage()
		n.refused(n.ask(n.Pod("billing")), providers.ReasonCredentialUnavailable)
		n.wantFailure(45*time.Minute, static, true)
	}},
}

// wantFailure checks that one failure is reported in the coming period.
func (n *node) wantFailure(period time.Duration, pod *providertest.Pod, stillServed bool) {
	n.Helper()
	time.Sleep(period)
	synctest.Wait()
	if len(n.failures) != 1 {
		n.Fatalf("%d failures were reported, want 1", len(n.failures))
	}
	if got := <-n.failures; got.pod != pod.Caller || got.Cached != stillServed || got.Failure.Reason != providers.ReasonCredentialUnavailable {
		n.Fatalf("got %+v, want a failure of %s with Cached %v", got, pod.Caller, stillServed)
	}
}
