package aws

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

func TestATokenIsIssuedWithoutAskingWhoCallsOrTheUpstream(t *testing.T) {
	f := newFixture(t)
	stranger := f.pod(providers.Grant{})
	stranger.Refusal = providers.Refuse(providers.ReasonUnknownCaller, http.StatusServiceUnavailable, "unknown")
	a := stranger.send(newRequest(http.MethodPut, "/latest/api/token", ttlHeader+": 300", tokenHeader+": stale"))
	want(t, "status", a.Status, http.StatusOK)
	want(t, "echoed TTL", a.Header.Get(ttlHeader), "300")
	want(t, "upstream calls", f.imds.Count(""), 0)
	wantRefusal(t, stranger.get(metaData+"mac", tokenHeader+": "+a.body), http.StatusServiceUnavailable, providers.ReasonUnknownCaller)
}

func TestTokenRequestsGetTheStatusesOfEC2(t *testing.T) {
	p := newFixture(t).pod(providers.Grant{})
	const path, ttl = "/latest/api/token", ttlHeader + ": 60"
	for name, test := range map[string]struct {
		request *http.Request
		status  int
	}{
		"no TTL":                   {newRequest(http.MethodPut, path), 400},
		"a TTL of zero":            {newRequest(http.MethodPut, path, ttlHeader+": 0"), 400},
		"a TTL over six hours":     {newRequest(http.MethodPut, path, ttlHeader+": 21601"), 400},
		"a TTL in words":           {newRequest(http.MethodPut, path, ttlHeader+": long"), 400},
		"a dated version":          {newRequest(http.MethodPut, "/2021-07-15/api/token", ttl), 403},
		"GET":                      {newRequest(http.MethodGet, path, ttl), 405},
		"PUT elsewhere":            {newRequest(http.MethodPut, metaData+"mac", ttl), 405},
		"extra slashes":            {newRequest(http.MethodPut, "//latest/api/token/", ttl), 200},
		"an open reverse proxy":    {newRequest(http.MethodPut, path, ttl, "X-Forwarded-For: 198.51.100.7"), 403},
		"a stranger behind a mesh": {newRequest(http.MethodPut, path, ttl, "X-Forwarded-For: 127.0.0.6, unknown"), 403},
		"the pod's mesh sidecar":   {newRequest(http.MethodPut, path, ttl, "X-Forwarded-For: 127.0.0.6, "+p.Addr().String()), 200},
	} {
		want(t, name, p.send(test.request).Status, test.status)
	}
}

func TestABadTokenIs401OnEveryPath(t *testing.T) {
	f := newFixture(t)
	p, neighbour := f.podWithRole("api"), f.podWithRole("api")
	p.Grant.Tokenless = true
	for _, token := range []string{tokenHeader + ": INVALID", neighbour.token()} {
		for _, path := range []string{"/", metaData + "mac", credentials, credentials + "api", "/latest/user-data", "/nothing", "/metadata/instance"} {
			wantRefusal(t, p.get(path, token), http.StatusUnauthorized, providers.ReasonBadToken, "curl -s -X PUT")
		}
	}
	want(t, "upstream calls", f.imds.Count(""), 0)
}

func TestATokenLastsForItsTTL(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		p := f.pod(providers.Grant{})
		token := p.token()
		time.Sleep(6*time.Hour - time.Second)
		p.read(metaData+"mac", token)
		time.Sleep(time.Second)
		wantRefusal(t, p.get(metaData+"mac", token), http.StatusUnauthorized, providers.ReasonBadToken, "expired")
	})
}

// Pods hold tokens for six hours across an upgrade, so their form is fixed.
func TestATokenKeepsItsForm(t *testing.T) {
	const token = "AAABi9AcVoDpxi66n52u1zTHIhR2xIy7IHKt0G7i4o7jjU5MUioFgQ=="
	client, now := "cni-1:4026532000:1", time.UnixMilli(1_700_000_000_000)
	signer := newTokenSigner(testConfig().TokenKey)
	want(t, "the pod", signer.check(token, client, now), nil)
	want(t, "another pod", signer.check(token, client+"0", now), errTokenForeign)
	want(t, "another node", newTokenSigner([]byte("another node's key")).check(token, client, now), errTokenForeign)
}

func TestCredentialsWithoutATokenShowTheCurlLineThatWorks(t *testing.T) {
	f := newFixture(t)
	p := f.podWithRole("api")
	wantRefusal(t, p.get(credentials), http.StatusUnauthorized, providers.ReasonTokenRequired)
	wantRefusal(t, p.get(credentials+"api"), http.StatusUnauthorized, providers.ReasonTokenRequired,
		`tokenlessCredentials: true to the policy rule "shop"`,
		`curl -H "X-aws-ec2-metadata-token: $(curl -s -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 300' `+
			`http://169.254.169.254/latest/api/token)" http://169.254.169.254/latest/meta-data/iam/security-credentials/api`+"\n")
	want(t, "calls to STS", f.sts.Count(""), 0)

	p.Grant.Tokenless = true
	p.read(credentials + "api")
}

func TestThePrintedCurlLineHoldsNoTextOfThePod(t *testing.T) {
	p := newFixture(t).podWithRole("api")
	for host, shown := range map[string]string{
		"$(reboot)":           " http://169.254.169.254/latest/",
		"[fe80::1%$(reboot)]": " http://169.254.169.254/latest/",
		"127.0.0.1:8169":      " http://127.0.0.1:8169/latest/",
		"[fd00:ec2::254]":     " 'http://[fd00:ec2::254]/latest/",
	} {
		r := newRequest(http.MethodGet, credentials+"$(reboot)")
		r.Host = host
		if body := p.send(r).body; strings.Contains(body, "reboot") || !strings.Contains(body, shown) {
			t.Errorf("with the host %q: %s", host, body)
		}
	}
}

func FuzzToken(f *testing.F) {
	client, now := "cni-1:4026532000:1", time.UnixMilli(1_700_000_000_000)
	signer := newTokenSigner(testConfig().TokenKey)
	issued := string(signer.issue(client, now.Add(time.Hour)))
	for _, seed := range []string{
		issued, "", "INVALID", issued[:54] + "\n\n", issued[:54] + "AA", "B" + issued[1:], strings.Repeat("=", tokenChars),
		string(signer.issue(client+"0", now.Add(time.Hour))), string(signer.issue(client, now)),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, token string) {
		if accepted := signer.check(token, client, now) == nil; accepted != (token == issued) {
			t.Errorf("%q: accepted is %v", token, accepted)
		}
	})
}
