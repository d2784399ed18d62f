// Package providertest is the test harness of the providers, with the
// conformance suite that each must pass. Only tests import it.
package providertest

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

// Client calls a handler without a socket, which would stop fake time. Like the
// clients of package upstream, it follows no redirect.
func Client(handler http.Handler) *http.Client {
	return &http.Client{
		Transport:     inMemory{handler},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

type inMemory struct{ http.Handler }

func (m inMemory) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Host = r.URL.Host
	recorder := httptest.NewRecorder()
	m.ServeHTTP(recorder, r)
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	return recorder.Result(), nil
}

// TokenFunc is a function as a providers.TokenSource.
type TokenFunc func(namespace, serviceAccount, audience string) (string, error)

// Token calls the function.
func (f TokenFunc) Token(_ context.Context, namespace, serviceAccount, audience string) (string, error) {
	return f(namespace, serviceAccount, audience)
}

// Tokens mints ten-minute tokens, as the daemon does.
func Tokens(issuer *emulator.Issuer) TokenFunc {
	return func(namespace, serviceAccount, audience string) (string, error) {
		return issuer.Token(namespace, serviceAccount, audience, 10*time.Minute), nil
	}
}

// Run runs a provider until the test ends.
func Run(t testing.TB, provider providers.Provider) {
	var running sync.WaitGroup
	ctx := t.Context()
	running.Go(func() {
		if err := provider.Run(ctx); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
}

// Pod is a caller, and a provider's client for its requests.
type Pod struct {
	*providers.Access
	// Refusal, if set, is what identifying it gives.
	Refusal *providers.Refusal

	id string
}

var pods atomic.Uint32

// NewPod makes a pod of the service account shop/api, at an address of its own.
func NewPod(grant providers.Grant) *Pod {
	n := pods.Add(1)
	return &Pod{id: fmt.Sprint("netns-", n), Access: &providers.Access{Grant: grant, Caller: providers.Caller{
		Addr:      netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}),
		Namespace: "shop", ServiceAccount: "api", Pod: fmt.Sprint("api-", n), UID: fmt.Sprint("uid-", n),
	}}}
}

// Addr is the pod's address.
func (p *Pod) Addr() netip.Addr { return p.Caller.Addr }

// ID is part of providers.Client.
func (p *Pod) ID() string { return p.id }

// Has is part of providers.Client.
func (p *Pod) Has(addr netip.Addr) bool { return addr == p.Addr() }

// Identify holds an unknown caller for a second, as the broker does.
func (p *Pod) Identify(ctx context.Context) (*providers.Access, *providers.Refusal) {
	if p.Refusal == nil {
		return p.Access, nil
	}
	if p.Refusal.Reason == providers.ReasonUnknownCaller {
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	return nil, p.Refusal
}

// Answer is a reply as a pod sees it, and the refusal behind it if there is one.
type Answer struct {
	*providers.Reply
	Refusal *providers.Refusal
}

// Send has a provider answer a request of the pod.
func (p *Pod) Send(t testing.TB, provider providers.Provider, r *http.Request) Answer {
	reply, refusal := provider.Answer(r, p)
	if (reply == nil) == (refusal == nil) {
		t.Fatalf("%s got the reply %v and the refusal %v", r.URL, reply, refusal)
	}
	if refusal != nil {
		reply = provider.Render(r, refusal)
	}
	return Answer{Reply: reply, Refusal: refusal}
}

// Request makes a request for the metadata address. A header is "Name: value".
func Request(method, target, body string, headers ...string) *http.Request {
	r := httptest.NewRequest(method, target, strings.NewReader(body))
	r.Host = "169.254.169.254"
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Add(name, value)
	}
	return r
}
