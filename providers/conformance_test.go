package providers_test

import (
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

// emulated is one way to an identity, with the emulators behind it. Its
// credentials last an hour.
type emulated struct {
	New    func(providers.Config) (providers.Provider, error)
	Config providers.Config
	// Pod makes a pod with the named identity, which the cloud trusts from then
	// on. The credential that Ask gets is the only one fetched ahead for it.
	Pod func(identity string) *providertest.Pod
	// Ask does what an SDK does for a credential, and returns the last answer.
	Ask func(send func(*http.Request) providertest.Answer) providertest.Answer
	// Unguarded asks for a credential as a forged request would.
	Unguarded *http.Request
	// Read asks the emulator whose credential a reply holds, and when it expires.
	// The identity has the name that was given to Pod.
	Read func(body []byte) (identity string, expires time.Time)
	// Issuer gives out the credentials. Each costs one call with CallPath in its path.
	Issuer   *emulator.Service
	CallPath string
	// Exchanged is set if credentials are bought with a service account token.
	Exchanged bool
	// OtherSettings change, by name, each setting that goes into any of the cloud's credentials.
	// DependsOn names those that go into this one.
	DependsOn     []string
	OtherSettings map[string]func(*providers.Config)
	// RequiredFlag is a flag without which a federated cloud cannot start.
	RequiredFlag string
}

const issuerURL = "https://oidc.example.com/prod"

type check struct {
	name string
	run  func(n *node)
}

// setups has every cloud, with every way to an identity.
var setups = map[string]func() emulated{
	"aws-assume-role":        func() emulated { return emulatedAWS(providers.ViaAssumeRole) },
	"aws-web-identity":       func() emulated { return emulatedAWS(providers.ViaWebIdentity) },
	"aws-federated-cloud":    federatedAWS,
	"azure-managed-identity": func() emulated { return emulatedAzure(providers.ViaManagedIdentity) },
	"azure-federated":        func() emulated { return emulatedAzure(providers.ViaFederated) },
	"azure-federated-cloud":  federatedAzure,
	"gcp-impersonation":      func() emulated { return emulatedGoogle(providers.ViaImpersonation) },
	"gcp-direct":             func() emulated { return emulatedGoogle(providers.ViaDirect) },
}

func TestConformance(t *testing.T) {
	for name, start := range setups {
		t.Run(name, func(t *testing.T) { conform(t, start) })
	}
}

// conform runs each check in fake time, on a new node.
func conform(t *testing.T, start func() emulated) {
	checks := slices.Concat(accessChecks, cacheChecks, lifetimeChecks)
	if start().Exchanged {
		checks = append(checks, exchangeChecks...)
	}
	if start().Config.Federated {
		checks = append(checks, federatedChecks...)
	}
	for _, check := range checks {
		t.Run(check.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { check.run(newNode(t, start())) })
		})
	}
}

// node is a running provider.
type node struct {
	*testing.T
	emulated
	providers.Provider
	failures chan failure
}

type failure struct {
	pod providers.Caller
	providers.CredentialStatus
}

func newNode(t *testing.T, cloud emulated) *node {
	n := &node{T: t, emulated: cloud, failures: make(chan failure, 1000)}
	n.Config.OnFailure = func(pod providers.Caller, status providers.CredentialStatus) { n.failures <- failure{pod, status} }
	var err error
	if n.Provider, err = n.New(n.Config); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.Close)
	return n
}

func (n *node) ask(pod *providertest.Pod) providertest.Answer {
	return n.Ask(func(r *http.Request) providertest.Answer { return pod.Send(n, n.Provider, r) })
}

// served checks that a pod gets an unexpired credential of the identity.
func (n *node) served(pod *providertest.Pod, identity string) (id string, expires time.Time) {
	n.Helper()
	got := n.ask(pod)
	if got.Status != http.StatusOK || got.Disclosure == nil {
		n.Fatalf("%s got %d with the disclosure %v: %s", identity, got.Status, got.Disclosure, got.Body)
	}
	holder, expires := n.Read(got.Body)
	if holder != identity || !expires.After(time.Now()) {
		n.Fatalf("%s got a credential of %q that expires in %v", identity, holder, time.Until(expires))
	}
	return got.Disclosure.CredentialID, expires
}

func (n *node) refused(got providertest.Answer, reason providers.Reason) {
	n.Helper()
	if got.Refusal == nil || got.Refusal.Reason != reason || got.Status < http.StatusBadRequest || got.Disclosure != nil {
		n.Fatalf("got %d %s (%#v), want the refusal %s", got.Status, got.Body, got.Refusal, reason)
	}
}

// retain declares the node's pods, and lets the fetches that are due run.
func (n *node) retain(pods ...*providertest.Pod) {
	var all []*providers.Access
	for _, pod := range pods {
		all = append(all, pod.Access)
	}
	n.Retain(all)
	synctest.Wait()
}

func (n *node) calls() int {
	synctest.Wait()
	return n.Issuer.Count(n.CallPath)
}

func (n *node) wantCalls(want int) {
	n.Helper()
	if got := n.calls(); got != want {
		n.Fatalf("%d calls for credentials, want %d", got, want)
	}
}

func (n *node) outage() {
	n.Issuer.Inject(emulator.Fault{Status: http.StatusServiceUnavailable})
}
