package aws

import (
	"net/http"
	"testing"
)

// cachedRequests are the requests that pods repeat, already answered once.
func cachedRequests(t testing.TB) (*pod, map[string]*http.Request) {
	p := newFixture(t).podWithRole("api")
	p.Grant.AWS.PolicyARNs = []string{"arn:aws:iam::aws:policy/ReadOnlyAccess"}
	requests := map[string]*http.Request{
		"credentials": newRequest(http.MethodGet, credentials+"api", p.token()),
		"static":      newRequest(http.MethodGet, metaData+"placement/region", p.token()),
		"dated":       newRequest(http.MethodGet, "/2021-07-15/meta-data/instance-id"),
	}
	for name, r := range requests {
		want(t, name, p.send(r).Status, http.StatusOK)
	}
	return p, requests
}

func TestCachedAnswersAllocateNothing(t *testing.T) {
	p, requests := cachedRequests(t)
	// The race detector empties pools at random, but not for most of the runs.
	for name, r := range requests {
		least := 100.0
		for range 20 {
			least = min(least, testing.AllocsPerRun(1, func() { _, _ = p.Ask(p.f, r) }))
		}
		want(t, name, least, 0)
	}
}

func BenchmarkCachedAnswer(b *testing.B) {
	p, requests := cachedRequests(b)
	for name, r := range requests {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				_, _ = p.Ask(p.f, r)
			}
		})
	}
}
