package providertest

import (
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

// Cloud is one way to an identity, with the emulators behind it. Its
// credentials last an hour.
type Cloud struct {
	// New makes a provider that reaches the emulators through Client.
	New    func(providers.Config) (providers.Provider, error)
	Config providers.Config
	// Pod makes a pod with the named identity, which the cloud trusts from then
	// on. The credential that Ask gets is the only one fetched ahead for it.
	Pod func(identity string) *Pod
	// Ask does what an SDK does for a credential, and returns the last answer.
	Ask func(send func(*http.Request) Answer) Answer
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
	// OtherSettings change, by name, each setting that goes into a credential.
	OtherSettings map[string]func(*providers.Config)
	// RequiredFlag is a flag without which a federated cloud cannot start.
	RequiredFlag string
}

type check struct {
	name string
	run  func(n *node)
}

// Conform runs the conformance suite, in fake time. It calls start for each test.
func Conform(t *testing.T, start func(t *testing.T) Cloud) {
	checks := slices.Concat(accessChecks, cacheChecks, lifetimeChecks)
	if start(t).Config.Federated {
		checks = append(checks, federatedChecks...)
	}
	for _, check := range checks {
		t.Run(check.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { check.run(newNode(t, start(t))) })
		})
	}
}

// node is a running provider.
type node struct {
	*testing.T
	Cloud
	providers.Provider
	failures chan failure
}

type failure struct {
	pod providers.Caller
	providers.CredentialStatus
}

func newNode(t *testing.T, cloud Cloud) *node {
	n := &node{T: t, Cloud: cloud, failures: make(chan failure, 1000)}
	n.Config.OnFailure = func(pod providers.Caller, status providers.CredentialStatus) { n.failures <- failure{pod, status} }
	var err error
	if n.Provider, err = n.New(n.Config); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.Close)
	return n
}

func (n *node) ask(pod *Pod) Answer {
	return n.Ask(func(r *http.Request) Answer { return pod.Send(n, n.Provider, r) })
}

// served checks that a pod gets an unexpired credential of the identity.
func (n *node) served(pod *Pod, identity string) (id string, expires time.Time) {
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

func (n *node) refused(got Answer, reason providers.Reason) {
	n.Helper()
	if got.Refusal == nil || got.Refusal.Reason != reason || got.Status < http.StatusBadRequest || got.Disclosure != nil {
		n.Fatalf("got %d %s (%#v), want the refusal %s", got.Status, got.Body, got.Refusal, reason)
	}
}

// retain declares the node's pods, and lets the fetches that are due run.
func (n *node) retain(pods ...*Pod) {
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
