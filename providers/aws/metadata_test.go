package aws

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestAStaticPathCostsOneCallWhateverItsVersionAndSpelling(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		p := f.pod(providers.Grant{})
		for i := range 1000 {
			path := fmt.Sprintf("/%04d-01-01/meta-data/Instance-ID%s", i, strings.Repeat("/", i%3))
			want(t, path, p.read(path), emulator.AWSInstanceID)
			time.Sleep(time.Hour)
		}
		want(t, "calls, with the token's", f.imds.Count(""), 2)
		want(t, "cache entries", len(f.static.Keys()), 1)
	})
}

func TestASpotNoticeArrivesWithinASecond(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		p := f.pod(providers.Grant{})
		for range 100 {
			a := p.get(metaData + "spot/instance-action")
			want(t, "status", a.Status, http.StatusNotFound)
			want(t, "refusal", a.refusal.Reason, "")
		}
		want(t, "calls", f.imds.Count("spot"), 1)
		f.imds.InterruptSpot()
		time.Sleep(time.Second)
		want(t, "the notice", strings.Contains(p.read(metaData+"spot/instance-action"), "terminate"), true)
	})
}

func TestAStaticItemThatWasAbsentIsFoundLater(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		p := f.pod(providers.Grant{})
		want(t, "status", p.get(metaData+"outpost-arn").Status, http.StatusNotFound)
		f.imds.Set("meta-data/outpost-arn", "arn")
		time.Sleep(absentTTL + time.Second)
		want(t, "later", p.read(metaData+"outpost-arn"), "arn")
	})
}

func TestNoHeaderOfThePodGoesUpAndNoneOfTheSessionComesDown(t *testing.T) {
	f := newFixture(t)
	p := f.pod(allow(providers.GroupUserData))
	r := newRequest(http.MethodGet, "/latest/user-data", p.token(), "X-Forwarded-For: 198.51.100.7", "X-Envoy-Attempt-Count: 1")
	r.URL.RawQuery = "a=b"
	a := p.send(r)
	want(t, "type", a.Header.Get("Content-Type"), "application/octet-stream")
	want(t, "the session's TTL", a.Header.Get(ttlHeader), "")
	call := f.imds.Calls()[1]
	want(t, "upstream path", call.URI, "/latest/user-data")
	for name := range r.Header {
		if call.Header.Get(name) == r.Header.Get(name) {
			t.Errorf("%s went upstream", name)
		}
	}
}

func TestADirectoryIsServedWhereTheUpstreamRedirects(t *testing.T) {
	f := newFixture(t, func(s *setup) {
		s.front = func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if strings.HasSuffix(r.URL.Path, "/new") || strings.HasSuffix(r.URL.Path, "/services") {
					http.Redirect(w, r, r.URL.Path+"/", http.StatusMovedPermanently)
					return
				}
				next.ServeHTTP(w, r)
			})
		}
	})
	f.imds.Set("meta-data/new/item", "x")
	p := f.pod(allow(providers.GroupUnlisted))
	want(t, "a listed one", p.read(metaData+"services"), "domain\npartition")
	want(t, "an unlisted one", p.read(metaData+"new"), "item")
}

func TestTheSessionIsRenewedBeforeItLapses(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		f.imds.Inject(emulator.Fault{Path: "meta-data", Delay: 800 * time.Millisecond})
		p := f.pod(providers.Grant{})
		for end := time.Now().Add(time.Hour); time.Now().Before(end); time.Sleep(time.Second) {
			p.read(metaData + "public-ipv4")
		}
		want(t, "calls", f.imds.Count("public-ipv4"), 2000)
		want(t, "token requests", f.imds.Count("api/token"), 14)
	})
}

func TestAForgottenSessionIsReplacedWithoutAPodNoticing(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		p := f.pod(providers.Grant{})
		p.read(metaData + "mac")
		f.imds.ForgetTokens()
		start := time.Now()
		p.read(metaData + "instance-id")
		want(t, "token requests", f.imds.Count("api/token"), 2)
		want(t, "in time for the Go SDK", time.Since(start) < 100*time.Millisecond, true)
	})
}

func TestWhileTheUpstreamFailsStaticDataIsServedAndTheRestIsRetryable(t *testing.T) {
	for _, fault := range []emulator.Fault{
		{Status: 401}, {Status: 403}, {Status: 410}, {Status: 429}, {Status: 503},
		// The token is not delayed: the SDK waits for it on a mutex, which stops fake time.
		{Path: "meta-data", Delay: time.Hour},
	} {
		for _, idle := range []time.Duration{0, time.Hour} { // after an hour the session has lapsed too
			inFakeTime(t, func(t *testing.T, f *fixture) {
				p := f.pod(providers.Grant{})
				p.read(metaData + "mac")
				p.get(metaData + "outpost-arn")
				f.imds.Inject(fault)
				time.Sleep(idle)
				want(t, "static", p.read(metaData+"mac"), emulator.AWSMAC)
				want(t, "static and absent", p.get(metaData+"outpost-arn").Status, http.StatusNotFound)

				time.Sleep(5 * time.Second)
				f.imds.ResetCalls()
				start := time.Now()
				for range 100 {
					wantRefusal(t, p.get(metaData+"public-ipv4"), http.StatusServiceUnavailable, providers.ReasonUpstreamUnavailable)
					if fault.Delay > 0 {
						break
					}
				}
				if took, calls := time.Since(start), len(f.imds.Calls()); took >= time.Second || calls > 4 {
					t.Errorf("%+v: held for %v, with %d calls", fault, took, calls)
				}
				f.imds.Heal()
				time.Sleep(10 * time.Second)
				p.read(metaData + "public-ipv4")
			})
		}
	}
}

func TestAPodThatVariesPathsWithoutEndIsTheOnlyOneLimited(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		noisy, quiet := f.pod(providers.Grant{}), f.pod(providers.Grant{})
		quiet.read(metaData + "mac")
		var flood sync.WaitGroup
		const seconds = 20
		for worker := range 50 {
			flood.Go(func() {
				for i, end := 0, time.Now().Add(seconds*time.Second); time.Now().Before(end); i++ {
					a := noisy.get(fmt.Sprintf("%snetwork/interfaces/macs/0e:00:00:%02x:00:%02x/vpc-id", metaData, worker, i))
					if a.Status != http.StatusNotFound && a.refusal.Reason != providers.ReasonLimit {
						t.Errorf("the noisy pod got %d %s", a.Status, a.body)
					}
					time.Sleep(100 * time.Millisecond)
				}
			})
		}
		for range seconds {
			time.Sleep(time.Second)
			start := time.Now()
			quiet.read(metaData + "mac")
			quiet.read(metaData + "public-ipv4")
			want(t, "the quiet pod's wait", time.Since(start), 0)
		}
		flood.Wait()
		if calls, entries := f.imds.Count("/macs/"), len(f.changing.Keys()); calls > 12*seconds || entries > 30 {
			t.Errorf("the flood cost %d calls and left %d entries", calls, entries)
		}
		want(t, "calls for the static path", f.imds.Count("meta-data/mac"), 1)
	})
}

func TestMetadataIsServedWhileTheNodeCannotBeDiscovered(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		f.imds.Inject(emulator.Fault{Path: "document", Nonsense: true})
		if _, err := f.Discover(t.Context()); err == nil {
			t.Fatal("discovered a node from nonsense")
		}
		p := f.podWithRole("api")
		want(t, "metadata", p.read(metaData+"mac"), emulator.AWSMAC)
		want(t, "credentials", p.askForCredentials().Status, http.StatusServiceUnavailable)

		f.imds.Heal()
		time.Sleep(5 * time.Second)
		p.credentials()
	})
}

func TestOnlyAnIMDSv2ServiceIsTakenForAWS(t *testing.T) {
	// The SDK would obey these, and a probe must not.
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1")
	status := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
	}
	for name, test := range map[string]struct {
		handler        http.Handler
		isAWS, unknown bool
	}{
		"EC2":                 {handler: emulator.NewAWS(emulator.AWSConfig{}), isAWS: true},
		"Azure":               {handler: emulator.NewAzure(emulator.AzureConfig{})},
		"a yes to everything": {handler: status(http.StatusOK)},
		"a service in pain":   {handler: status(http.StatusServiceUnavailable), unknown: true},
	} {
		server := httptest.NewServer(test.handler)
		endpoint, _ := url.Parse(server.URL)
		isAWS, err := Cloud().Probe(t.Context(), endpoint)
		if isAWS != test.isAWS || (err != nil) != test.unknown {
			t.Errorf("%s: got %v, %v", name, isAWS, err)
		}
		server.Close()
		if _, err := Cloud().Probe(t.Context(), endpoint); err == nil {
			t.Errorf("%s: no error once it is gone", name)
		}
	}
}
