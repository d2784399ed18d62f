package upstream

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Reply is what a service answered, read whole.
type Reply struct {
	Status int
	Header http.Header
	Body   []byte
}

// Read takes the results of an HTTP client's Do, and reads and closes the body.
func Read(response *http.Response, err error) (*Reply, error) {
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, err
	}
	return &Reply{Status: response.StatusCode, Header: response.Header, Body: body}, nil
}

// Response turns the reply back into the form that an SDK's transport returns.
func (r *Reply) Response(request *http.Request) *http.Response {
	return &http.Response{StatusCode: r.Status, Header: r.Header, Body: io.NopCloser(bytes.NewReader(r.Body)), Request: request}
}

// Transient reports whether the status means trouble that ends by itself.
func (r *Reply) Transient() bool {
	switch r.Status {
	case http.StatusRequestTimeout, http.StatusGone, http.StatusTooManyRequests:
		return true
	}
	return r.Status >= http.StatusInternalServerError
}

// Cause drops the method and URL that wrap the error of a call with no reply.
func Cause(err error) error {
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return failure.Err
	}
	return err
}

// Unreachable is the refusal for a call that got no reply.
func Unreachable(reason providers.Reason, service string, err error) *providers.Refusal {
	return providers.Refuse(reason, http.StatusServiceUnavailable, "%s gave no answer: %v", service, Cause(err))
}

// Summary gives the status, and the text of an error page without the secrets
// that were sent.
func (r *Reply) Summary(secrets ...string) string {
	summary := fmt.Sprintf("%d %s", r.Status, http.StatusText(r.Status))
	if r.Status < http.StatusBadRequest {
		return summary // the body may be what was asked for
	}
	if text := PageText(r.Body, secrets...); text != "" && strings.Replace(text, " - ", " ", 1) != summary { // EC2's page only repeats the status
		summary += fmt.Sprintf(": %q", text)
	}
	return summary
}

// Unavailable is the refusal for a reply that is worth asking for again.
func Unavailable(reason providers.Reason, service string, got *Reply, secrets ...string) *providers.Refusal {
	refusal := providers.Refuse(reason, http.StatusServiceUnavailable, "%s answered %s", service, got.Summary(secrets...))
	refusal.RetryAfter = RetryAfter(got.Header)
	return refusal
}

// Failure turns an error into a refusal. A refusal that the error wraps is kept.
// Any other error becomes a retryable refusal that names what was wanted.
func Failure(err error, reason providers.Reason, wanted string) *providers.Refusal {
	if refusal, ok := errors.AsType[*providers.Refusal](err); ok {
		return refusal
	}
	refusal := providers.Refuse(reason, http.StatusServiceUnavailable, "could not get %s: %v", wanted, err)
	if errors.Is(err, ErrOverShare) {
		refusal.Reason, refusal.Status = providers.ReasonLimit, http.StatusTooManyRequests
		refusal.Fix = "ask for fewer different things a second"
	}
	refusal.RetryAfter = time.Second
	return refusal
}
