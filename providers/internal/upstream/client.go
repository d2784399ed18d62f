// Package upstream calls the metadata service and the clouds' token services, and
// turns their failures into refusals. Its HTTP clients are bounded in time, size
// and rate, and follow no redirect.
package upstream

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// MaxReply bounds a reply's body. The largest real reply, Azure's instance
// document with 64 KiB of user data, is under a tenth of it.
const MaxReply = 1 << 20

// ErrTooLarge is a reply over MaxReply.
var ErrTooLarge = fmt.Errorf("the reply is over the limit of %d bytes", MaxReply)

// Metadata returns a client for the metadata service, which must never be
// reached through an HTTP proxy. A request's context bounds the call.
func Metadata(limits Limits, observer providers.Observer) *http.Client {
	return client(&transport{
		next:     newTransport(2 * time.Second),
		limiter:  newLimiter(limits),
		service:  providers.ServiceIMDS,
		observer: observer,
	})
}

// Credentials returns a client for a token service, which honours HTTPS_PROXY. A
// request's context bounds the call.
func Credentials(service providers.Service, observer providers.Observer) *http.Client {
	next := newTransport(5 * time.Second)
	next.Proxy = http.ProxyFromEnvironment
	return client(&transport{next: next, limiter: newLimiter(Limits{}), service: service, observer: observer})
}

func client(t *transport) *http.Client {
	return &http.Client{
		Transport:     t,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

func newTransport(connect time.Duration) *http.Transport {
	return &http.Transport{
		DialContext:            (&net.Dialer{Timeout: connect}).DialContext,
		TLSHandshakeTimeout:    connect,
		IdleConnTimeout:        30 * time.Second,
		MaxResponseHeaderBytes: 64 << 10,
		DisableCompression:     true,
	}
}

type transport struct {
	next     *http.Transport
	limiter  *limiter
	service  providers.Service
	observer providers.Observer // may be nil
}

// RoundTrip returns a reply whose body is already in memory.
func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	done, err := t.limiter.admit(r.Context())
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return nil, err
	}
	defer done()

	start := time.Now()
	reply, body, err := t.exchange(r)
	if t.observer != nil {
		t.observer.Observe(t.service, t.observedStatus(reply, body), time.Since(start), err)
	}
	return reply, err
}

func (t *transport) exchange(r *http.Request) (*http.Response, []byte, error) {
	reply, err := t.next.RoundTrip(r)
	if err != nil {
		return nil, nil, err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(io.LimitReader(reply.Body, MaxReply+1))
	if err != nil {
		return nil, nil, fmt.Errorf("reading the reply: %w", err)
	}
	if len(body) > MaxReply {
		return nil, nil, ErrTooLarge
	}
	reply.Body = io.NopCloser(bytes.NewReader(body))
	return reply, body, nil
}

// observedStatus is the status to count in the metrics. STS answers 400 even when
// it is throttling, or could not reach the cluster's issuer.
func (t *transport) observedStatus(reply *http.Response, body []byte) int {
	switch {
	case reply == nil:
		return 0
	case t.service != providers.ServiceSTS || reply.StatusCode != http.StatusBadRequest:
	case bytes.Contains(body, []byte("<Code>Throttling")):
		return http.StatusTooManyRequests
	case bytes.Contains(body, []byte("<Code>IDPCommunicationError")):
		return http.StatusServiceUnavailable
	}
	return reply.StatusCode
}

// CloseIdleConnections is called by http.Client's method of the same name.
func (t *transport) CloseIdleConnections() { t.next.CloseIdleConnections() }

// RetryAfter reads a reply's Retry-After header; it is zero if there is none.
func RetryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 31); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if at, err := http.ParseTime(value); err == nil {
		return max(time.Until(at), 0)
	}
	return 0
}
