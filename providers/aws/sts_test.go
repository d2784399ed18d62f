package aws

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

func stsErrorBody(code, message string) string {
	return "<ErrorResponse><Error><Code>" + code + "</Code><Message>" + message + "</Message></Error></ErrorResponse>"
}

func stsCredentialsBody(inside string) string {
	return "<AssumeRoleResponse><AssumeRoleResult><Credentials>" + inside + "</Credentials></AssumeRoleResult></AssumeRoleResponse>"
}

func TestAccessDeniedShowsTheMissingTrustStatement(t *testing.T) {
	f := newFixture(t)
	p := f.podAs(providers.AWSIdentity{Role: "arn:aws:iam::444455556666:role/api", ExternalID: "shibboleth", SessionTags: true})
	a := p.askForCredentials()
	wantRefusal(t, a, http.StatusForbidden, providers.ReasonCredentialRefused, "AccessDenied: User: ", "exists and is spelt so", "across accounts",
		`{"Effect":"Allow","Principal":{"AWS":"arn:aws:iam::111122223333:role/node-role"},"Action":["sts:AssumeRole","sts:TagSession"],`+
			`"Condition":{"StringEquals":{"sts:ExternalId":"THE-CONFIGURED-EXTERNAL-ID"}}}`)
	want(t, "identity", a.refusal.Identity, p.Grant.AWS.Role)
	want(t, "what explain shows", *p.Credentials(f)[0].Failure, a.refusal)

	p = f.podAs(providers.AWSIdentity{Via: providers.ViaWebIdentity, Role: "api"})
	wantRefusal(t, p.askForCredentials(), http.StatusForbidden, providers.ReasonCredentialRefused,
		`{"Effect":"Allow","Principal":{"Federated":"arn:aws:iam::111122223333:oidc-provider/oidc.example.com/id/CLUSTER"},`+
			`"Action":["sts:AssumeRoleWithWebIdentity"],"Condition":{"StringEquals":{"oidc.example.com/id/CLUSTER:aud":"sts.amazonaws.com",`+
			`"oidc.example.com/id/CLUSTER:sub":"system:serviceaccount:shop:api"}}}`)
}

func TestARepairedTrustPolicyTakesEffectWithinSeconds(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		p := f.podAs(providers.AWSIdentity{Role: "api"})
		for range 600 {
			want(t, "status", p.askForCredentials().Status, http.StatusForbidden)
			time.Sleep(100 * time.Millisecond)
		}
		if calls := f.sts.Count(""); calls > 25 {
			t.Errorf("a minute of refusals cost %d calls", calls)
		}
		f.sts.PutRole(emulator.Role{ARN: "api"})
		time.Sleep(5 * time.Second)
		p.credentials()
	})
}

func TestARoleOfAnotherPartitionIsRefusedWithoutACall(t *testing.T) {
	f := newFixture(t)
	a := f.podAs(providers.AWSIdentity{Role: "arn:aws-cn:iam::111122223333:role/api"}).askForCredentials()
	wantRefusal(t, a, http.StatusForbidden, providers.ReasonCredentialRefused, "starts with arn:aws:")
	want(t, "calls", f.sts.Count(""), 0)
}

func TestWebIdentityFailuresNameTheirCause(t *testing.T) {
	forbidden := providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "no right").WithFix("set the chart's value")
	foreign := emulator.NewIssuer("https://other.example.com").Token("shop", "api", stsAudience, time.Hour)
	for part, test := range map[string]struct {
		token  string
		err    error
		status int
	}{
		"set the chart's value":  {err: fmt.Errorf("minting: %w", forbidden), status: 403},
		"the API server is down": {err: errors.New("the API server is down"), status: 503},
		`an IAM OIDC provider for the issuer "https://other.example.com"`: {token: foreign, status: 403},
	} {
		inFakeTime(t, func(t *testing.T, f *fixture) {
			a := f.podAs(providers.AWSIdentity{Via: providers.ViaWebIdentity, Role: "api"}).askForCredentials()
			if a.Status != test.status || !strings.Contains(a.body, part) {
				t.Errorf("want %d with %q, got %d %s", test.status, part, a.Status, a.body)
			}
		}, func(s *setup) {
			s.config.Tokens = providertest.TokenFunc(func(_, _, _ string) (string, error) { return test.token, test.err })
		})
	}
}

func TestInAnOutageCredentialsAreServedUntilTheyExpireAndNeverAfter(t *testing.T) {
	for name, fault := range map[string]emulator.Fault{
		"down":       {Status: 503},
		"throttling": {Status: 400},
		"slow":       {Delay: time.Hour},
		"nonsense":   {Nonsense: true},
		"empty":      {Body: stsCredentialsBody("")},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeTime(t, func(t *testing.T, f *fixture) {
				p, neighbour := f.podWithRole("api"), f.podWithRole("billing")
				first := p.credentials()
				fault.Identity = p.Grant.AWS.Role
				f.sts.Inject(fault)
				for time.Until(first.expires) > 20*time.Second {
					want(t, "key", p.credentials().AccessKeyID, first.AccessKeyID)
					time.Sleep(15 * time.Second)
				}
				if calls := f.sts.Count("role/api"); calls > 80 {
					t.Errorf("half an hour of failures cost %d calls", calls)
				}
				time.Sleep(time.Until(first.expires))
				wantRefusal(t, p.askForCredentials(), http.StatusServiceUnavailable, providers.ReasonCredentialUnavailable, p.Grant.AWS.Role)
				want(t, "held under a second", time.Since(first.expires) < time.Second, true)
				start := time.Now()
				neighbour.credentials()
				want(t, "the neighbour's wait", time.Since(start), 0)

				f.sts.Heal()
				time.Sleep(30 * time.Second)
				p.credentials()
			})
		})
	}
}

func TestOneThrottledCallIsHiddenFromThePod(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		f.sts.Inject(emulator.Fault{Status: 400, Times: 1})
		start := time.Now()
		f.podWithRole("api").credentials()
		want(t, "in time for the Go SDK", time.Since(start) < 500*time.Millisecond, true)
	})
}

func TestAnAbsurdExpiryIsNotBelieved(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		f.sts.SetLifetime(100 * 365 * 24 * time.Hour)
		want(t, "life", time.Until(f.podWithRole("long").credentials().expires), time.Hour)
		f.sts.SetLifetime(-time.Minute)
		wantRefusal(t, f.podWithRole("dead").askForCredentials(), http.StatusServiceUnavailable, providers.ReasonCredentialUnavailable, "clock")
		want(t, "the node's life", time.Until(f.podAs(providers.AWSIdentity{Via: providers.ViaNode}).credentials().expires), maxNodeLife)
	}, func(s *setup) { s.node.Lifetime = 1000 * time.Hour })
}

func TestNodeKeysThatSTSNoLongerKnowsAreReplacedAtOnce(t *testing.T) {
	f := newFixture(t)
	f.podWithRole("api").credentials()
	f.imds.Rotate()
	f.sts.Inject(emulator.Fault{Status: 403, Body: stsErrorBody("InvalidClientTokenId", "invalid"), Times: 1})
	f.podWithRole("billing").credentials()
	calls := f.sts.Calls()
	if signer := func(i int) string { return calls[i].Header.Get("X-Amz-Security-Token") }; signer(1) == signer(2) {
		t.Error("the second attempt had the same keys")
	}
}

func TestBrokenNodeCredentialsAreNeverServed(t *testing.T) {
	for part, body := range map[string]string{
		"AssumeRoleUnauthorizedAccess: EC2 cannot assume the role": `{"Code":"AssumeRoleUnauthorizedAccess","Message":"EC2 cannot assume the role"}`,
		"not a credentials document":                               `{"Code":"Success","SecretAccessKey":"` + emulator.NodeSecret,
		"lacks a key":                                              `{"Code":"Success","Expiration":"2100-01-01T00:00:00Z"}`,
		"already expired":                                          `{"Code":"Success","AccessKeyId":"A","SecretAccessKey":"s","Token":"t","Expiration":"2001-01-01T00:00:00Z"}`,
	} {
		f := newFixture(t)
		f.imds.Inject(emulator.Fault{Path: emulator.AWSNodeRole, Body: body})
		for _, p := range []*pod{f.podAs(providers.AWSIdentity{Via: providers.ViaNode}), f.podWithRole("api")} {
			a := p.askForCredentials()
			wantRefusal(t, a, http.StatusServiceUnavailable, providers.ReasonCredentialUnavailable, part)
			want(t, "a secret shows", strings.Contains(a.body, emulator.NodeSecret), false)
		}
	}
}

func TestNoErrorOfSTSShowsASecret(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		f.podWithRole("api").credentials()
		nodeToken := f.sts.Calls()[0].Header.Get("X-Amz-Security-Token")
		for i, fault := range []emulator.Fault{
			{Status: 403, Body: stsErrorBody("SignatureDoesNotMatch", "should have been x-amz-security-token:"+nodeToken)},
			{Status: 400, Body: stsErrorBody("ValidationError", "Value 'shibboleth' at 'externalId' failed")},
			{Status: 400, Body: stsErrorBody("Odd", "\u009b2J"+strings.Repeat("long ", 10000))},
			{Body: stsCredentialsBody("<Expiration>" + nodeToken + "x</Expiration>")},
			{Body: "<AssumeRoleResponse><AssumeRoleResult><Credentials><SecretAccessKey>" + emulator.NodeSecret},
			{Status: 502, Body: "<html>" + nodeToken},
		} {
			f.sts.Inject(fault)
			p := f.podAs(providers.AWSIdentity{Role: fmt.Sprint("role-", i), ExternalID: "shibboleth"})
			a := p.askForCredentials()
			shown := fmt.Sprintf("%s %+v", a.body, p.Credentials(f)[0].Failure)
			hidden := slices.Concat(f.imds.Secrets(), f.sts.Secrets(), []string{emulator.NodeSecret, "shibboleth", "\u009b"})
			if a.Status == http.StatusOK || len(a.body) > 1000 || slices.ContainsFunc(hidden, func(s string) bool { return strings.Contains(shown, s) }) {
				t.Errorf("fault %d: %d %s", i, a.Status, shown)
			}
		}
	})
}
