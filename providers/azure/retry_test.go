package azure

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net/http"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

// ServeHTTP lets an SDK in the pod reach the provider.
func (p *pod) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	got := p.do(r)
	maps.Copy(w.Header(), got.Header)
	w.WriteHeader(got.Status)
	_, _ = w.Write(got.Body)
}

// askAzidentity has the real SDK, with its own retries, get a token from service.
func askAzidentity(ctx context.Context, service http.Handler) error {
	credential, err := azidentity.NewManagedIdentityCredential(&azidentity.ManagedIdentityCredentialOptions{
		ID:            azidentity.ClientID(web.ClientID),
		ClientOptions: azcore.ClientOptions{Transport: &http.Client{Transport: &providertest.Network{Tokens: service}}},
	})
	if err != nil {
		return err
	}
	// A new resource each time, since the SDK's cache is the whole process's.
	_, err = credential.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{"api://" + rand.Text()}})
	return err
}

func TestAzidentityOutlastsThroughTheProxyWhatItOutlastsAlone(t *testing.T) {
	for _, test := range []struct {
		fault emulator.Fault
		lasts time.Duration
	}{
		{emulator.Fault{Status: 410}, 10 * time.Second},
		{emulator.Fault{Status: 410}, 70 * time.Second},
		{emulator.Fault{Status: 404}, 70 * time.Second},
		{emulator.Fault{Status: 429}, 70 * time.Second},
		{emulator.Fault{Status: 500}, 70 * time.Second},
		{emulator.Fault{Status: 429, RetryAfter: time.Second}, 5900 * time.Millisecond},
		{emulator.Fault{Status: 503, RetryAfter: 10 * time.Second}, 59 * time.Second},
		{emulator.Fault{Status: 503, RetryAfter: 24 * time.Second}, 100 * time.Second},
	} {
		t.Run(fmt.Sprint(test.fault.Status, " for ", test.lasts), func(t *testing.T) {
			onNode(t, func(t *testing.T, n *node) {
				for way, service := range map[string]http.Handler{"alone": n.imds, "through the proxy": n.pod(managed(web))} {
					n.imds.Inject(test.fault)
					time.AfterFunc(test.lasts, n.imds.Heal)
					start := time.Now()
					if err := askAzidentity(t.Context(), service); err != nil {
						t.Fatalf("%s, it gave up after %v: %.200v", way, time.Since(start), err)
					}
				}
			})
		})
	}
}

func TestAzidentityOutlastsTheProxysOwnTransientRefusals(t *testing.T) {
	for reason, status := range map[providers.Reason]int{providers.ReasonNotReady: 503, providers.ReasonLimit: 429} {
		onNode(t, func(t *testing.T, n *node) {
			refused, served := n.pod(), n.pod(managed(web))
			refused.Refusal = &providers.Refusal{Reason: reason, Status: status, RetryAfter: time.Second}
			ends := time.Now().Add(time.Minute)
			err := askAzidentity(t.Context(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if time.Now().Before(ends) {
					refused.ServeHTTP(w, r)
				} else {
					served.ServeHTTP(w, r)
				}
			}))
			if err != nil {
				t.Errorf("%s: %.200v", reason, err)
			}
		})
	}
}

// The SDKs for Python, JavaScript and .NET wait longer for these two than for a 503.
func TestTheStatusesOfAServiceThatIsUpdatingArePassedOn(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.imds.Inject(emulator.Fault{Status: http.StatusGone})
		p, starting := n.pod(managed(web)), n.pod()
		p.get(vaultToken, header).refused(http.StatusGone, providers.ReasonCredentialUnavailable, "temporarily_unavailable")
		p.get(instancePath+version).refused(http.StatusGone, providers.ReasonUpstreamUnavailable)
		n.pod(federated(app)).get(vaultToken, header).refused(http.StatusGone, providers.ReasonCredentialUnavailable)
		starting.Refusal = providers.Refuse(providers.ReasonNotReady, http.StatusServiceUnavailable, "starting")
		starting.get(vaultToken, header).refused(http.StatusGone, providers.ReasonNotReady)

		n.imds.Inject(emulator.Fault{Status: http.StatusNotFound})
		p.get(tokenFor+storage, header).refused(http.StatusNotFound, providers.ReasonCredentialUnavailable, "temporarily_unavailable")

		n.imds.Heal()
		time.Sleep(time.Minute)
		n.pod(federated(app)).get(vaultToken, header).ok()
		starting.get(vaultToken, header).refused(http.StatusServiceUnavailable, providers.ReasonNotReady)
	})
}

// Every SDK pauses for two seconds or more before its last attempt.
func TestTheLastAttemptOfAnSDKIsNotAnsweredFromMemory(t *testing.T) {
	forEachSource(t, func(_ *testing.T, p *pod, service *emulator.Service) {
		service.Inject(emulator.Fault{Path: "/token", Status: http.StatusInternalServerError, Times: 5})
		for range 5 {
			p.get(vaultToken, header).refused(http.StatusServiceUnavailable, providers.ReasonCredentialUnavailable)
			time.Sleep(2 * time.Second)
		}
		p.get(vaultToken, header).ok()
	})
}

func TestRetryAfterShortensNoSDKsPatience(t *testing.T) {
	const goSDK, python, javascript = "azsdk-go-azidentity/v1.15.0", "azsdk-python-identity/1.26.0", "azsdk-js-identity/4.13.1"
	const cloud, own = providers.ReasonCredentialUnavailable, providers.ReasonLimit
	for _, test := range []struct {
		agent  string
		reason providers.Reason
		status int
		asked  time.Duration
		want   string
	}{
		{python, cloud, 503, 0, ""},
		{python, cloud, 503, time.Second, ""},
		{python, cloud, 503, 2 * time.Second, "3"},
		{python, cloud, 503, time.Minute, "72"},
		{goSDK, cloud, 503, time.Minute, "25"},
		{goSDK, own, 429, time.Second, ""},
		{python, providers.ReasonUnknownCaller, 503, time.Second, ""},
		{javascript, own, 429, time.Second, "3"},
	} {
		r := providertest.Request(http.MethodGet, vaultToken, "", header, "User-Agent: "+test.agent)
		reply := new(provider).Render(r, &providers.Refusal{Reason: test.reason, Status: test.status, RetryAfter: test.asked})
		if got := reply.Header.Get("Retry-After"); got != test.want {
			t.Errorf("%+v: got %q", test, got)
		}
	}
}
