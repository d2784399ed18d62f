package upstream

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Result is the outcome of one HTTP exchange: a reply that was read whole, or an error.
type Result struct {
	Method string
	// Status is zero if there was no reply, and Err then says why.
	Status int
	Header http.Header
	Body   []byte
	Err    error

	client *Client
	host   string
}

// Response returns the result in the form that an SDK expects of its transport.
func (r *Result) Response(request *http.Request) (*http.Response, error) {
	if r.Err != nil {
		return nil, r.Err
	}
	return &http.Response{StatusCode: r.Status, Header: r.Header, Body: io.NopCloser(bytes.NewReader(r.Body)), Request: request}, nil
}

// Transient reports whether the result is a failure that ends by itself.
func (r *Result) Transient() bool {
	switch r.Status {
	case 0, http.StatusRequestTimeout, http.StatusGone, http.StatusTooManyRequests:
		return true
	}
	return r.Status >= http.StatusInternalServerError
}

// Unavailable makes the refusal for a failure that is worth retrying. It quotes an error page,
// without the secrets that were sent.
func (r *Result) Unavailable(secrets ...string) *providers.Refusal {
	if r.Status == 0 {
		// The error quotes a reply that is not HTTP.
		return Unavailable("%s gave no answer: %s", r.client.name, Excerpt(fmt.Sprint(r.Err), secrets...)).
			WithFix("if this lasts, check that the node can reach %s; %s", cmp.Or(r.host, r.client.name), r.client.fix)
	}
	status := fmt.Sprintf("%d %s", r.Status, http.StatusText(r.Status))
	refusal := Unavailable("%s answered %s", r.client.name, status)
	refusal.RetryAfter = RetryAfter(r.Header)
	if r.Status < http.StatusBadRequest {
		refusal.Message += ", but not with what was asked for" // the body could hold a credential
	} else if text := pageText(r.Body, secrets...); text != "" && strings.Replace(text, " - ", " ", 1) != status { // EC2's page only repeats the status
		refusal.Message += fmt.Sprintf(": %q", text)
	}
	return refusal
}

// NoToken makes the refusal for a result that holds no token. An OAuth error, or an error of
// Google's APIs, is a lasting refusal. Any other page is most likely from a firewall or an HTTP
// proxy, and so is worth retrying.
func (r *Result) NoToken(secrets ...string) *providers.Refusal {
	var oauth struct {
		Error       string
		Description string `json:"error_description"`
	}
	var google struct {
		Error struct{ Status, Message string }
	}
	if json.Unmarshal(r.Body, &oauth) != nil && json.Unmarshal(r.Body, &google) == nil {
		oauth.Error, oauth.Description = google.Error.Status, google.Error.Message
	}
	if r.Transient() || r.Status < http.StatusBadRequest || oauth.Error+oauth.Description == "" {
		return r.Unavailable(secrets...)
	}
	// Entra's trace ids are cut off, because they differ on every call.
	text, _, _ := strings.Cut(oauth.Error+": "+oauth.Description, "Trace ID:")
	return Refused("%s refused the token with %d: %s", r.client.name, r.Status, Excerpt(text, secrets...))
}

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

// Unavailable makes the refusal for a failure that may end by itself.
func Unavailable(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonUpstreamUnavailable, http.StatusServiceUnavailable, format, args...)
}

// Refused makes the refusal for a failure that lasts until somebody changes a setting.
func Refused(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, format, args...)
}

// Says reports whether a refusal's message has any of the phrases, which must be in
// lower case. Providers choose their advice by what the cloud said.
func Says(refusal *providers.Refusal, phrases ...string) bool {
	message := strings.ToLower(refusal.Message)
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(message, phrase) })
}

// Failure turns an error, if there is one, into a refusal that names what was wanted.
// If the error wraps a refusal, its reason and fix are kept.
func Failure(err error, wanted string) *providers.Refusal {
	if err == nil {
		return nil
	}
	cause, isRefusal := errors.AsType[*providers.Refusal](err)
	if !isRefusal {
		cause = Unavailable("%v", err)
		cause.RetryAfter = time.Second
	}
	refusal := *cause
	refusal.Message = "could not get " + wanted + ": " + cause.Message
	return &refusal
}
