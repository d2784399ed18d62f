package azure

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	vault      = "https://vault.azure.net"
	storage    = "https://storage.azure.com/"
	header     = "Metadata: true"
	version    = "?api-version=2021-02-01"
	tokenFor   = tokenPath + "?api-version=2018-02-01&resource="
	vaultToken = tokenFor + vault
	issuerURL  = "https://oidc.example/cluster/"
)

var (
	web     = emulator.NewAzureIdentity("web")
	batch   = emulator.NewAzureIdentity("batch")
	kubelet = emulator.NewAzureIdentity("kubelet")
	// app is federated with the service account shop/api.
	app = emulator.NewAzureIdentity("app")

	viaNode = providers.AzureIdentity{Via: providers.ViaNode}
)

func managed(identity emulator.AzureIdentity, resources ...string) providers.AzureIdentity {
	return providers.AzureIdentity{Via: providers.ViaManagedIdentity, ClientID: identity.ClientID, Resources: resources}
}

func federated(identity emulator.AzureIdentity, resources ...string) providers.AzureIdentity {
	return providers.AzureIdentity{Via: providers.ViaFederated, ClientID: identity.ClientID, Resources: resources}
}

// node is a provider on an emulated machine.
type node struct {
	*provider
	t       testing.TB
	imds    *emulator.Azure
	entra   *emulator.Entra
	issuer  *emulator.Issuer
	network *providertest.Network
}

// setup is what a test may change before its node starts.
type setup struct {
	machine emulator.AzureConfig
	config  providers.Config
	// intercept sees each call for the metadata service first.
	intercept func(*http.Request)
}

func newNode(t testing.TB, changes ...func(*setup)) *node {
	n := &node{t: t, issuer: emulator.NewIssuer(issuerURL)}
	s := setup{
		machine: emulator.AzureConfig{Identities: []emulator.AzureIdentity{web, batch, kubelet}},
		config: providers.Config{
			Upstream: providertest.Upstream(),
			Azure:    providers.AzureConfig{TenantID: emulator.AzureTenantID},
			Tokens:   providertest.Tokens(n.issuer),
		},
		intercept: func(*http.Request) {},
	}
	for _, change := range changes {
		change(&s)
	}
	n.imds = emulator.NewAzure(s.machine)
	n.entra = emulator.NewEntra(emulator.EntraConfig{
		Cluster:      n.issuer.Cluster(),
		Applications: []emulator.Application{{ClientID: app.ClientID, Subjects: []string{emulator.Subject("shop", "api")}}},
	})
	n.network = &providertest.Network{Tokens: n.entra, Metadata: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.intercept(r)
		n.imds.ServeHTTP(w, r)
	})}
	s.config.Transport = n.network
	made, err := newProvider(s.config)
	if err != nil {
		t.Fatal(err)
	}
	n.provider = made.(*provider)
	t.Cleanup(n.Close)
	return n
}

// onNode runs a test in fake time.
func onNode(t *testing.T, test func(t *testing.T, n *node), changes ...func(*setup)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newNode(t, changes...)) })
}

// pod is a caller of a node.
type pod struct {
	*providertest.Pod
	node *node
}

func (n *node) pod(identities ...providers.AzureIdentity) *pod {
	return &pod{providertest.NewPod(providers.Grant{Rule: "shop", Azure: identities}), n}
}

// result is what a pod receives, with the refusal behind it.
type result struct {
	*providers.Reply
	t       testing.TB
	refusal *providers.Refusal
}

func (p *pod) get(target string, headers ...string) result {
	return p.send(http.MethodGet, target, "", headers...)
}

func (p *pod) send(method, target, body string, headers ...string) result {
	return p.do(providertest.Request(method, target, body, headers...))
}

func (p *pod) do(r *http.Request) result {
	got := p.Send(p.node.t, p.node, r)
	return result{Reply: got.Reply, t: p.node.t, refusal: got.Refusal}
}

func (r result) ok() string {
	r.t.Helper()
	if r.Status != http.StatusOK {
		r.t.Fatalf("got %d %s", r.Status, r.Body)
	}
	return string(r.Body)
}

// fields fails unless every field is a string, as the service's are.
func (r result) fields() map[string]string {
	r.t.Helper()
	var fields map[string]string
	if err := json.Unmarshal(r.Body, &fields); err != nil {
		r.t.Fatalf("%d %s: %v", r.Status, r.Body, err)
	}
	return fields
}

func (r result) token() string {
	r.t.Helper()
	r.ok()
	return r.fields()["access_token"]
}

func (r result) claims() emulator.Claims {
	r.t.Helper()
	claims, err := emulator.ParseClaims(r.token())
	if err != nil {
		r.t.Fatal(err)
	}
	return claims
}

func (r result) isOf(clientID string) {
	r.t.Helper()
	if got := r.claims().ClientID; got != clientID {
		r.t.Errorf("the token is of %s, want %s", got, clientID)
	}
}

// refused checks the status, the reason, and what the pod can read.
func (r result) refused(status int, reason providers.Reason, says ...string) {
	r.t.Helper()
	if r.refusal == nil || r.Status != status || r.refusal.Reason != reason {
		r.t.Fatalf("got %d %s (%#v), want %d %s", r.Status, r.Body, r.refusal, status, reason)
	}
	fields := r.fields()
	for _, part := range says {
		if text := fields["error"] + " " + fields["error_description"]; !strings.Contains(text, part) {
			r.t.Errorf("the refusal lacks %q:\n%s", part, text)
		}
	}
}

func wantCalls(t *testing.T, service *emulator.Service, part string, want int) {
	t.Helper()
	if got := service.Count(part); got != want {
		t.Errorf("%d upstream calls for %q, want %d", got, part, want)
	}
}

var errAPIServer = errors.New("the API server is down")
