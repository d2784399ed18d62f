package aws

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testIssuer  = "https://oidc.example.com/id/CLUSTER"
	metaData    = "/latest/meta-data/"
	credentials = metaData + "iam/security-credentials/"
)

// fixture is a provider between pods and the emulators.
type fixture struct {
	*provider
	t    testing.TB
	imds *emulator.AWS
	sts  *emulator.STS
}

// setup is what a test may change before the provider is made.
type setup struct {
	node   emulator.AWSConfig
	config providers.Config
	// stsRegion is empty for the node's.
	stsRegion string
	// front, if set, stands between the provider and the metadata service.
	front func(next http.Handler) http.Handler
}

func testConfig() providers.Config {
	return providers.Config{
		Upstream: providertest.Upstream(),
		TokenKey: []byte("0123456789abcdef0123456789abcdef"),
	}
}

func newFixture(t testing.TB, changes ...func(*setup)) *fixture {
	t.Helper()
	issuer := emulator.NewIssuer(testIssuer)
	s := setup{config: testConfig(), front: func(next http.Handler) http.Handler { return next }}
	s.config.Tokens = providertest.Tokens(issuer)
	for _, change := range changes {
		change(&s)
	}
	f := &fixture{t: t, imds: emulator.NewAWS(s.node)}
	f.sts = emulator.NewSTS(emulator.STSConfig{Node: f.imds, Region: s.stsRegion, Cluster: issuer.Cluster()})
	s.config.Transport = &providertest.Network{Metadata: s.front(f.imds), Tokens: f.sts}
	made, err := newProvider(s.config)
	if err != nil {
		t.Fatal(err)
	}
	f.provider = made.(*provider)
	t.Cleanup(f.Close)
	return f
}

// inFakeTime runs a test against a new fixture, on a clock that costs nothing.
func inFakeTime(t *testing.T, test func(t *testing.T, f *fixture), changes ...func(*setup)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newFixture(t, changes...)) })
}

// pod is a caller of the fixture's provider.
type pod struct {
	*providertest.Pod
	f *fixture
}

func (f *fixture) pod(grant providers.Grant) *pod { return &pod{providertest.NewPod(grant), f} }

// podAs adds a pod with an identity, whose Role may be a bare name.
func (f *fixture) podAs(id providers.AWSIdentity) *pod {
	if id.Role != "" {
		id.Role = completeRole(id.Role, f.imds.RoleARN(""))
	}
	return f.pod(providers.Grant{Rule: "shop", AWS: &id})
}

// podWithRole adds a pod whose role exists and trusts the node.
func (f *fixture) podWithRole(name string) *pod {
	f.sts.PutRole(emulator.Role{ARN: name})
	return f.podAs(providers.AWSIdentity{Via: providers.ViaAssumeRole, Role: name})
}

// answer is a reply as a pod sees it, and the refusal behind it if there is one.
type answer struct {
	*providers.Reply
	refusal providers.Refusal
	body    string
}

func newRequest(method, path string, headers ...string) *http.Request {
	r := providertest.Request(method, "/", "", headers...)
	r.URL.Path = path
	return r
}

func (p *pod) send(r *http.Request) answer {
	got := p.Send(p.f.t, p.f, r)
	return answer{Reply: got.Reply, refusal: *cmp.Or(got.Refusal, &providers.Refusal{}), body: string(got.Body)}
}

func (p *pod) get(path string, headers ...string) answer {
	return p.send(newRequest(http.MethodGet, path, headers...))
}

// token returns the header of a new session.
func (p *pod) token() string {
	return tokenHeader + ": " + p.send(newRequest(http.MethodPut, "/latest/api/token", ttlHeader+": 21600")).body
}

func (p *pod) read(path string, headers ...string) string {
	p.f.t.Helper()
	a := p.get(path, headers...)
	if a.Status != http.StatusOK {
		p.f.t.Fatalf("GET %s: %d %s", path, a.Status, a.body)
	}
	return a.body
}

// askForCredentials does what an SDK does, and returns the last answer.
func (p *pod) askForCredentials() answer {
	token := p.token()
	listing := p.get(credentials, token)
	if listing.Status != http.StatusOK {
		return listing
	}
	return p.get(credentials+listing.body, token)
}

// credentialDocument is what IMDS serves under a role's name.
type credentialDocument struct {
	Code, LastUpdated, Type, AccessKeyID, SecretAccessKey, Token, Expiration string
}

// keys are credentials that a pod got, with what STS knows of them.
type keys struct {
	credentialDocument
	session emulator.Session
	expires time.Time
}

func (p *pod) credentials() keys {
	p.f.t.Helper()
	a := p.askForCredentials()
	var k keys
	err := json.Unmarshal(a.Body, &k.credentialDocument)
	if a.Status != http.StatusOK || err != nil {
		p.f.t.Fatalf("credentials of %s: %d %s", p.Caller, a.Status, a.body)
	}
	if k.expires, err = time.Parse(timeLayout, k.Expiration); err != nil {
		p.f.t.Fatal(err)
	}
	var known bool
	if k.session, known = p.f.sts.Session(k.AccessKeyID); !known {
		p.f.t.Fatalf("STS does not know the key %s", k.AccessKeyID)
	}
	return k
}

// wantRefusal checks a refusal's status and reason, and parts of what curl shows.
func wantRefusal(t testing.TB, a answer, status int, reason providers.Reason, parts ...string) {
	t.Helper()
	if a.Status != status || a.refusal.Reason != reason {
		t.Fatalf("got %d %q: %s\nwant %d %q", a.Status, a.refusal.Reason, a.body, status, reason)
	}
	for _, part := range parts {
		if !strings.Contains(a.body, part) {
			t.Errorf("the refusal lacks %q:\n%s", part, a.body)
		}
	}
}

func want[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
