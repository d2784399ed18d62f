// Package providertest lets tests call a provider as the broker does, with the
// emulators behind it and no socket in between.
package providertest

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

const metadataHost = "imds.invalid"

// Network is a transport that calls handlers without a socket, which would stop fake time.
type Network struct {
	// Metadata gets the calls to Upstream, and Tokens gets all others.
	Metadata, Tokens http.Handler
}

// Upstream returns the URL of a Network's metadata service.
func Upstream() *url.URL { return &url.URL{Scheme: "http", Host: metadataHost} }

// RoundTrip implements http.RoundTripper.
func (n *Network) RoundTrip(r *http.Request) (*http.Response, error) {
	handler := n.Tokens
	if r.URL.Host == metadataHost {
		handler = n.Metadata
	}
	r = r.Clone(r.Context())
	r.Host = r.URL.Host
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, r)
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	return recorder.Result(), nil
}

// TokenFunc is a function as a providers.TokenSource.
type TokenFunc func(namespace, serviceAccount, audience string) (string, error)

// Token calls the function.
func (f TokenFunc) Token(_ context.Context, namespace, serviceAccount, audience string, _ time.Duration) (string, error) {
	return f(namespace, serviceAccount, audience)
}

// Tokens mints as the API server does, for ten minutes or more.
func Tokens(issuer *emulator.Issuer) providers.TokenSource { return IssuerTokens{issuer} }

// IssuerTokens is an emulated issuer as a providers.TokenSource.
type IssuerTokens struct{ Issuer *emulator.Issuer }

// Token mints a token.
func (i IssuerTokens) Token(_ context.Context, namespace, serviceAccount, audience string, lifetime time.Duration) (string, error) {
	return i.Issuer.Token(namespace, serviceAccount, audience, max(lifetime, 10*time.Minute)), nil
}

// Pod is a caller, and the peer that its requests come from.
type Pod struct {
	*providers.Access
	// Refusal, if set, is how the broker would refuse the pod.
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

// ID is part of providers.Peer.
func (p *Pod) ID() string { return p.id }

// Has is part of providers.Peer.
func (p *Pod) Has(addr netip.Addr) bool { return addr == p.Addr() }

// Answer is a reply as a pod sees it, and the refusal behind it if there is one.
type Answer struct {
	*providers.Reply
	Refusal *providers.Refusal
}

// Ask calls a provider in the order that the broker does.
func (p *Pod) Ask(provider providers.Provider, r *http.Request) (*providers.Reply, *providers.Refusal) {
	if reply, refusal := provider.AnswerAnonymous(r, p); reply != nil || refusal != nil {
		return reply, refusal
	}
	if p.Refusal != nil {
		return nil, p.Refusal
	}
	return provider.Answer(r, p, p.Access)
}

// Send has a provider answer a request of the pod.
func (p *Pod) Send(t testing.TB, provider providers.Provider, r *http.Request) Answer {
	reply, refusal := p.Ask(provider, r)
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

// Credentials returns all that a provider lists for the pod.
func (p *Pod) Credentials(provider interface {
	Credentials(*providers.Access, int) ([]providers.CredentialStatus, bool)
}) []providers.CredentialStatus {
	statuses, _ := provider.Credentials(p.Access, math.MaxInt16)
	return statuses
}
