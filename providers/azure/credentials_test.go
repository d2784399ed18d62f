package azure

import (
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

// sources are the ways to a token, each with the service that issues it.
var sources = map[string]struct {
	identity providers.AzureIdentity
	service  func(*node) *emulator.Service
}{
	"managed":   {managed(web), func(n *node) *emulator.Service { return &n.imds.Service }},
	"node":      {viaNode, func(n *node) *emulator.Service { return &n.imds.Service }},
	"federated": {federated(app), func(n *node) *emulator.Service { return &n.entra.Service }},
}

func forEachSource(t *testing.T, test func(t *testing.T, p *pod, service *emulator.Service)) {
	for name, source := range sources {
		t.Run(name, func(t *testing.T) {
			onNode(t, func(t *testing.T, n *node) { test(t, n.pod(source.identity), source.service(n)) },
				func(s *setup) { s.machine.Lifetime = time.Hour })
		})
	}
}

func TestATokenInUseIsRenewedAheadForAWeek(t *testing.T) {
	forEachSource(t, func(t *testing.T, p *pod, service *emulator.Service) {
		service.Inject(emulator.Fault{Delay: 100 * time.Millisecond})
		p.get(vaultToken, header).ok()
		goroutines := runtime.NumGoroutine()
		const hours = 7 * 24
		for range hours * 6 {
			time.Sleep(10 * time.Minute)
			start := time.Now()
			left := time.Until(time.Unix(p.get(vaultToken, header).claims().Expires, 0))
			if waited := time.Since(start); left < 10*time.Minute || waited > 0 {
				t.Fatalf("waited %v for a token with %v left", waited, left)
			}
		}
		if calls := service.Count("/token"); calls > 3*hours {
			t.Errorf("%d calls in %d hours", calls, hours)
		}
		if now := runtime.NumGoroutine(); now > goroutines+2 {
			t.Errorf("the goroutines grew from %d to %d", goroutines, now)
		}
	})
}

func TestATokenIsServedThroughAnOutageUntilItExpiresAndNeverAfter(t *testing.T) {
	for name, fault := range map[string]emulator.Fault{
		"410": {Status: 410}, "429": {Status: 429}, "500": {Status: 500}, "slow": {Delay: time.Hour},
		"nonsense": {Nonsense: true}, "no token": {Body: `{"expires_in":"3600"}`}, "redirect": {Status: 302},
		"already expired": {Body: `{"access_token":"old","token_type":"Bearer","expires_on":"1000"}`},
	} {
		t.Run(name, func(t *testing.T) {
			forEachSource(t, func(t *testing.T, p *pod, service *emulator.Service) {
				first := p.get(vaultToken, header)
				expires := time.Unix(first.claims().Expires, 0)
				service.Inject(fault)
				for ; time.Until(expires) > 0; time.Sleep(time.Minute) {
					if p.get(vaultToken, header).token() != first.token() {
						t.Fatal("the token changed")
					}
				}
				status := http.StatusServiceUnavailable
				if fault.Status == http.StatusGone && service == &p.node.imds.Service {
					status = http.StatusGone
				}
				p.get(vaultToken, header).refused(status, providers.ReasonCredentialUnavailable, "temporarily_unavailable")
				if calls := service.Count(""); calls < 4 || calls > 45 {
					t.Errorf("%d calls in half an hour of outage", calls)
				}
				service.Heal()
				time.Sleep(3 * time.Minute)
				p.get(vaultToken, header).ok()
			})
		})
	}
}

func TestNoRefusalOrStatusHoldsASecret(t *testing.T) {
	forEachSource(t, func(t *testing.T, p *pod, service *emulator.Service) {
		token := p.get(vaultToken, header).token()
		var shown string
		for i, fault := range []emulator.Fault{
			{Body: `{"access_token":"` + token}, {Body: `{"access_token":"` + token + `","expires_in":"soon"}`},
			{Body: `{"access_token":"` + token + `"}`, Status: 500}, {Body: `{"access_token":"` + token + `"}`, Status: 400},
		} {
			service.Inject(fault)
			got := p.get(fmt.Sprint(tokenFor, "api://", i), header)
			if got.refusal == nil {
				t.Fatalf("fault %d got %s", i, got.Body)
			}
			shown += string(got.Body)
		}
		shown += fmt.Sprintf("%+v", p.Credentials(p.node))
		for _, secret := range service.Secrets() {
			if strings.Contains(shown, secret[:min(len(secret), 60)]) {
				t.Errorf("a secret is in %s", shown)
			}
		}
	})
}

func TestSlowCallsOfOnePodDoNotStarveANeighbourWithTheSameIdentity(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.imds.Inject(emulator.Fault{Delay: 2 * time.Second})
		noisy := n.pod(managed(web))
		var flood sync.WaitGroup
		for i := range 300 {
			flood.Go(func() { noisy.get(fmt.Sprint(tokenFor, "api://", i), header) })
			time.Sleep(100 * time.Millisecond)
		}
		got := n.pod(managed(web)).get(vaultToken, header)
		flood.Wait()
		got.isOf(web.ClientID)
	})
}

func TestListedResourcesArePrefetchedAndForgottenWithTheLastPod(t *testing.T) {
	forEachSource(t, func(t *testing.T, p *pod, service *emulator.Service) {
		n, unlisted := p.node, p.node.pod(p.Grant.Azure[0])
		p.Grant.Azure[0].Resources = []string{vault}
		n.Retain([]*providers.Access{p.Access, unlisted.Access})
		synctest.Wait()
		wantCalls(t, service, "/token", 1)
		p.get(vaultToken, header).ok()
		unlisted.get(tokenFor+storage, header).ok()
		wantCalls(t, service, "/token", 2)

		n.Retain([]*providers.Access{p.Access, unlisted.Access})
		statuses := unlisted.Credentials(n)
		if len(statuses) != 2 || statuses[0].Resource != storage || !statuses[0].Cached || statuses[1].Renews.IsZero() {
			t.Errorf("the credentials are %+v", statuses)
		}
		time.Sleep(3 * time.Hour)
		if statuses := p.Credentials(n); len(statuses) != 1 || statuses[0].Resource != vault || !statuses[0].Cached {
			t.Errorf("after hours without use, the credentials are %+v", statuses)
		}

		unlisted.get(tokenFor+storage, header).ok()
		n.Retain([]*providers.Access{n.pod(managed(batch)).Access})
		time.Sleep(cache.UnusedTTL + time.Second)
		if statuses := unlisted.Credentials(n); len(statuses) != 1 || statuses[0].Cached || statuses[0].Identity == "" {
			t.Errorf("after its last pod, the credentials are %+v", statuses)
		}
		service.ResetCalls()
		time.Sleep(3 * time.Hour)
		wantCalls(t, service, "", 0)
	})
}

func TestAPodThatVariesItsRequestsWithoutEndHarmsOnlyItself(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		noisy, quiet := n.pod(managed(web)), n.pod(managed(web))
		first := quiet.get(vaultToken, header).token()
		start := time.Now()
		for i := range 200 {
			noisy.get(fmt.Sprint(tokenFor, "api://", i), header)
			noisy.get(fmt.Sprintf("%s?api-version=20%02d-%02d-01", instancePath, i%100, i/100))
		}
		if calls, allowed := n.imds.Count(""), 4*int(time.Since(start).Seconds())+20; calls > allowed {
			t.Errorf("%d upstream calls, want at most %d", calls, allowed)
		}
		if kept := len(n.Keys()); kept > tokensPerCaller+1 {
			t.Errorf("%d tokens are kept", kept)
		}

		n.imds.ResetCalls()
		var flood sync.WaitGroup
		limited := make(chan result, 100)
		for i := range cap(limited) {
			flood.Go(func() {
				if got := noisy.get(fmt.Sprint(tokenFor, "api://flood", i), header); got.refusal != nil {
					limited <- got
				}
			})
		}
		synctest.Wait()
		start = time.Now()
		if quiet.get(vaultToken, header).token() != first || n.imds.Count("") > 12 {
			t.Errorf("the neighbour lost its token, or the flood cost %d calls", n.imds.Count(""))
		}
		quiet.get(tokenFor+storage, header).ok()
		quiet.get(instancePath + version).ok()
		if waited := time.Since(start); waited > 0 {
			t.Errorf("the neighbour waited %v", waited)
		}
		flood.Wait()
		(<-limited).refused(http.StatusTooManyRequests, providers.ReasonLimit, "share")
	})
}

func TestTheEnvironmentCannotRedirectATokenCall(t *testing.T) {
	for name, env := range map[string][]string{
		"App Service": {"IDENTITY_ENDPOINT=http://elsewhere.invalid/token", "IDENTITY_HEADER=x"},
		"Arc":         {"IDENTITY_ENDPOINT=http://elsewhere.invalid/token", "IMDS_ENDPOINT=http://elsewhere.invalid"},
		"Cloud Shell": {"MSI_ENDPOINT=http://elsewhere.invalid/token"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, setting := range env {
				key, value, _ := strings.Cut(setting, "=")
				t.Setenv(key, value)
			}
			onNode(t, func(t *testing.T, n *node) {
				n.pod(managed(web)).get(vaultToken, header).isOf(web.ClientID)
				wantCalls(t, &n.imds.Service, "/token", 1)
			})
		})
	}
	for _, variable := range []string{"AZURE_REGIONAL_AUTHORITY_NAME", "MSAL_FORCE_REGION"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "westus")
			onNode(t, func(t *testing.T, n *node) {
				n.pod(federated(app)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, variable)
				wantCalls(t, &n.entra.Service, "", 0)
			})
		})
	}
}

func TestATokenThatNoRuleListsOutlivesItsPodAndTheProcess(t *testing.T) {
	forEachSource(t, func(t *testing.T, p *pod, service *emulator.Service) {
		n, pods := p.node, []*providers.Access{p.Access}
		n.Retain(pods)
		before := p.get(tokenFor+storage, header).token()
		service.Inject(emulator.Fault{Status: http.StatusServiceUnavailable})
		n.Retain(nil)
		time.Sleep(time.Minute)
		n.Retain(pods)

		snapshot := n.Snapshot()
		n.Close()
		next, _ := newProvider(n.cfg)
		n.provider = next.(*provider)
		t.Cleanup(n.Close)
		if restored, err := n.Restore(snapshot); restored != 1 || err != nil {
			t.Fatalf("restored %d, %v", restored, err)
		}
		n.Retain(pods)
		time.Sleep(20 * time.Minute)
		if p.get(tokenFor+storage, header).token() != before {
			t.Error("the token changed")
		}
		wantCalls(t, service, "/token", 1)
	})
}
