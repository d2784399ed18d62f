package gcp

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

var email = emulator.GoogleEmail("etl")

// rig is a provider, with a Google at which shop/api may impersonate email.
type rig struct {
	*testing.T
	providers.Provider
	google *emulator.Google
}

func inFakeTime(t *testing.T, name string, change func(*providers.Config, *emulator.GoogleConfig), test func(rig)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			issuer := emulator.NewIssuer(issuerURL)
			cfg, project := settings(issuer), emulator.GoogleConfig{Cluster: issuer.Cluster(), Accounts: map[string][]string{email: {emulator.Subject("shop", "api")}}}
			if change != nil {
				change(&cfg, &project)
			}
			google := emulator.NewGoogle(project)
			cfg.Transport = &providertest.Network{Tokens: google}
			provider, err := newProvider(cfg)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(provider.Close)
			test(rig{t, provider, google})
		})
	})
}

func (r rig) get(pod *providertest.Pod, target string, headers ...string) providertest.Answer {
	return pod.Send(r, r.Provider, providertest.Request(http.MethodGet, target, "", append(headers, header)...))
}

func TestEachPathHasTheStatusAndBodyThatClientsNeed(t *testing.T) {
	etl, direct, untrusted := impersonating("etl"), withDirectAccess(), impersonating("untrusted")
	refused := providertest.NewPod(providers.Grant{NoIdentity: providers.Refuse(providers.ReasonBadAnnotation, http.StatusNotFound, "a bad annotation")})
	for _, c := range []struct {
		pod    *providertest.Pod
		target string
		status int
		body   string
	}{
		{etl, "/", 200, "computeMetadata/\n"},
		{etl, v1 + "/instance", 200, "service-accounts/\n"},
		{etl, v1 + "/project/project-id", 200, "example-project"},
		{etl, v1 + "/project/project-id?alt=json", 200, `"example-project"`},
		{etl, v1 + "/project/numeric-project-id", 200, "123456789012"},
		{etl, v1 + "/universe/universe-domain", 200, "googleapis.com"},
		{etl, accountsPath + "/", 200, "default/\n" + email + "/\n"},
		{etl, accountsPath + "/" + url.QueryEscape(email) + "/?recursive=True", 200, `{"aliases":["default"],"email":"` + email + `","scopes":["` + defaultScope + `"]}`},
		{etl, own + "/email", 200, email},
		{direct, own + "/email", 200, "lab.svc.id.goog"},

		{etl, v1 + "/?recursive=true", 404, "not on Google"},
		{etl, v1 + "/instance/?recursive=true", 404, "not on Google"},
		{etl, v1 + "/instance/attributes/kube-env", 404, "not on Google"},
		{etl, root + "/v1beta1/instance/service-accounts/default/token", 404, "not on Google"},
		{etl, accountsPath + "/" + emulator.GoogleEmail("billing") + "/token", 403, "this pod's is " + email},
		{etl, accountsPath + "/" + emulator.GoogleEmail("billing") + "/email", 404, "this pod's is " + email},
		{etl, own + "/identity", 400, "one audience"},
		{etl, own + "/identity?audience=a%0Ab", 400, "visible ASCII"},
		{etl, own + "/identity?audience=" + strings.Repeat("a", maxAudience+1), 400, "limit of 1024"},
		{etl, own + "/token?scopes=" + strings.Repeat("a", maxScopeBytes+1), 400, "2048 bytes"},
		{etl, own + "/token?scopes=%zz", 400, "malformed"},
		{etl, own + "/token?scopes=storage", 403, "check the scopes"},
		{direct, own + "/token?scopes=storage", 403, "check the scopes"},
		{etl, own + "/token?transport=mtls&binding-enforcement=on", 400, "bound to a certificate"},
		{direct, own + "/identity?audience=a", 404, "via: direct"},
		{untrusted, own + "/token", 403, "getAccessToken"},
		{untrusted, own + "/identity?audience=a", 404, "getOpenIdToken"},
		{refused, own + "/token", 403, "a bad annotation"},
		{refused, own + "/email", 404, "a bad annotation"},
	} {
		inFakeTime(t, fmt.Sprintf("%.80s", c.target), nil, func(r rig) {
			got := r.get(c.pod, c.target)
			body, isJSON := string(got.Body), got.Header.Get("Content-Type") == "application/json"
			if got.Status != c.status || !strings.Contains(body, c.body) || c.status == 200 && body != c.body || got.Disclosure != nil {
				r.Errorf("got %d %q, want %d %q", got.Status, body, c.status, c.body)
			}
			if got.Header.Get(flavorHeader) != flavor || isJSON != strings.ContainsAny(body[:1], `{"`) {
				r.Errorf("the headers of %q are %v", body, got.Header)
			}
		})
	}
}

func TestTokens(t *testing.T) {
	const storage, pubsub = "https://www.googleapis.com/auth/devstorage.read_only", "https://www.googleapis.com/auth/pubsub"
	for name, pod := range map[string]*providertest.Pod{"impersonation": impersonating("etl"), "direct": withDirectAccess()} {
		inFakeTime(t, name+" honours scopes in any order, and lasts an hour", nil, func(r rig) {
			first, second := r.get(pod, own+"/token?scopes="+pubsub+","+storage), r.get(pod, own+"/token?scopes="+storage+","+pubsub+","+storage)
			issued, _ := r.google.Token(accessTokenIn(first.Body))
			if !slices.Equal(issued.Scopes, []string{storage, pubsub}) || *first.Disclosure != *second.Disclosure || !strings.Contains(string(first.Body), `"expires_in":3599,`) {
				r.Errorf("got %s for %v, and then %s", first.Body, issued.Scopes, second.Body)
			}
			plain, named := r.get(pod, own+"/token"), r.get(pod, own+"/token?scopes="+defaultScope)
			if *plain.Disclosure != *named.Disclosure || plain.Disclosure.CredentialID == first.Disclosure.CredentialID || plain.Disclosure.Resource != defaultScope {
				r.Errorf("the default scope gives %+v and %+v", plain.Disclosure, named.Disclosure)
			}
			time.Sleep(10 * time.Minute)
			if later := r.get(pod, own+"/token"); !strings.Contains(string(later.Body), `"expires_in":2999,`) {
				r.Errorf("ten minutes later: %s", later.Body)
			}
		})
	}
	inFakeTime(t, "ID tokens are for their audience, and share one exchange of a short token", nil, func(r rig) {
		for _, audience := range []string{"https://a.example.com/?x=1&y", "b"} {
			got := r.get(impersonating("etl"), own+"/identity?format=full&audience="+url.QueryEscape(audience))
			if issued, _ := r.google.Token(string(got.Body)); issued.Audience != audience || issued.Holder != email || got.Disclosure == nil {
				r.Errorf("for %s Google issued %+v: %s", audience, issued, got.Body)
			}
		}
		federatedToken, _ := r.google.Token(strings.TrimPrefix(r.google.Calls()[1].Header.Get("Authorization"), "Bearer "))
		if calls := r.google.Count("/v1/token"); calls != 1 || time.Until(federatedToken.Expires) != 10*time.Minute {
			r.Errorf("%d exchanges, for a token of %v", calls, time.Until(federatedToken.Expires))
		}
	})
	inFakeTime(t, "a federated token that IAM no longer takes is replaced", nil, func(r rig) {
		r.google.Inject(emulator.Fault{Path: ":generate", Status: http.StatusUnauthorized, Times: 1})
		first := r.get(impersonating("etl"), own+"/token")
		time.Sleep(3 * time.Second)
		if second := r.get(impersonating("etl"), own+"/token"); first.Status != 503 || second.Status != 200 || r.google.Count("/v1/token") != 2 {
			r.Errorf("got %d, then %d, after %d exchanges", first.Status, second.Status, r.google.Count("/v1/token"))
		}
	})
	inFakeTime(t, "a request is answered before Node's client gives up", nil, func(r rig) {
		r.google.Inject(emulator.Fault{Delay: time.Minute})
		start := time.Now()
		if got := r.get(impersonating("etl"), own+"/token"); got.Status != 503 || time.Since(start) >= 3*time.Second {
			r.Errorf("got %d after %v", got.Status, time.Since(start))
		}
	})
	inFakeTime(t, "a pod that makes up audiences causes a trickle, and keeps a bounded share", nil, func(r rig) {
		pod, start := impersonating("etl"), time.Now()
		for i := range 200 {
			r.get(pod, fmt.Sprint(own, "/identity?audience=", i))
		}
		if kept := len(pod.Credentials(r)); kept > tokensPerCaller+1 || float64(r.google.Count(":generate")) > 11+2*time.Since(start).Seconds() {
			r.Errorf("%d tokens are kept, after %d calls in %v", kept, r.google.Count(":generate"), time.Since(start))
		}
	})
	inFakeTime(t, "status has the tokens that a pod chose, and their failed renewals", nil, func(r rig) {
		pod, neighbour := impersonating("etl"), impersonating("etl")
		neighbour.Caller.ServiceAccount = "web"
		r.get(pod, own+"/token?scopes="+storage)
		r.get(pod, own+"/identity?audience=a")
		r.google.Inject(emulator.Fault{Status: http.StatusServiceUnavailable})
		time.Sleep(31 * time.Minute)
		var stale []string
		for _, status := range pod.Credentials(r) {
			if status.Cached && status.Failure != nil {
				stale = append(stale, status.Resource)
			}
		}
		if others := neighbour.Credentials(r); !slices.Equal(stale, []string{"audience a", storage}) || len(others) != 1 {
			r.Errorf("the stale tokens are %q, and another service account has %+v", stale, others)
		}
	})
	inFakeTime(t, "no grant lifts the guard against forged requests", nil, func(r rig) {
		pod := impersonating("etl")
		pod.Grant.Tokenless = true
		for _, item := range []string{"/token", "/identity?audience=a", "/email"} {
			bare, relayed := pod.Send(r, r.Provider, providertest.Request(http.MethodGet, own+item, "")), r.get(pod, own+item, "X-Forwarded-For: 192.0.2.1")
			if bare.Status != 403 || relayed.Status != 403 || r.google.Count("") != 0 {
				r.Errorf("%s: got %d without the header, and %d when relayed", item, bare.Status, relayed.Status)
			}
		}
	})
}

func TestAWatchIsHeldWhileTheValueStays(t *testing.T) {
	inFakeTime(t, "email", nil, func(r rig) {
		etag := r.get(impersonating("etl"), own+"/email").Header.Get("Etag")
		for query, want := range map[string]time.Duration{"last_etag=" + etag: maxWatch, "timeout_sec=2": 2 * time.Second, "last_etag=old": 0} {
			start := time.Now()
			if got := r.get(impersonating("etl"), own+"/email?wait_for_change=true&"+query); got.Status != 200 || time.Since(start) != want {
				r.Errorf("%s: got %d after %v", query, got.Status, time.Since(start))
			}
		}
	})
}

func TestTheRootIsTakenOnlyFromGooglesClients(t *testing.T) {
	for line, want := range map[string]bool{header: true, "User-Agent: gcloud-golang/0.1": true, "User-Agent: curl/8": false, "Metadata: true": false} {
		if got := new(provider).Owns(providertest.Request(http.MethodGet, "/", "", line)); got != want {
			t.Errorf("with %s: %v", line, got)
		}
	}
}
