package server

import (
	"net/http"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/imds-proxy/imds-proxy/providers"
)

// What a request may take. Each is well above what any SDK needs.
const (
	MaxURLBytes    = 4 << 10
	MaxHeaderBytes = 16 << 10
	MaxHeaderLines = 128
	MaxBodyBytes   = 16 << 10

	// RequestTimeout is how long a request may take to arrive whole.
	RequestTimeout = 10 * time.Second
	// answerTimeout is longer than any provider waits for its upstream.
	answerTimeout = 3 * time.Minute
	// replyTimeout is how long a client may leave a reply unread.
	replyTimeout = 10 * time.Second
	// idleTimeout is longer than the SDKs' own, so that they close first.
	idleTimeout = 2 * time.Minute

	// What a refused client may still send, unread.
	lingerTime     = 500 * time.Millisecond
	maxLingerBytes = 1 << 20
)

func checkHead(r *http.Request) error {
	size, lines := 0, 0
	for key, values := range r.Header {
		// The parser lets "Content-Length :" by, which others may take for a length.
		if !httpguts.ValidHeaderFieldName(key) {
			return malformed()
		}
		for _, value := range values {
			size, lines = size+len(key)+len(value), lines+1
		}
	}
	switch {
	case len(r.RequestURI) > MaxURLBytes:
		return tooLarge(http.StatusRequestURITooLong, "URL", MaxURLBytes)
	case size > MaxHeaderBytes:
		return tooLarge(http.StatusRequestHeaderFieldsTooLarge, "header", MaxHeaderBytes)
	case lines > MaxHeaderLines:
		return tooManyLines()
	case r.ContentLength > MaxBodyBytes:
		return tooLarge(http.StatusRequestEntityTooLarge, "body", MaxBodyBytes)
	}
	return nil
}

// malformed leaves out the parser's error, which may quote a header's secret.
func malformed() *providers.Refusal {
	return providers.Refuse(providers.ReasonBadRequest, http.StatusBadRequest, "the request is not well-formed HTTP/1.1")
}

func tooLarge(status int, what string, limit int) *providers.Refusal {
	return providers.Refuse(providers.ReasonLimit, status, "the request's %s is over the limit of %d bytes", what, limit)
}

func tooManyLines() *providers.Refusal {
	return providers.Refuse(providers.ReasonLimit, http.StatusRequestHeaderFieldsTooLarge,
		"the request's header is over the limit of %d lines", MaxHeaderLines)
}
