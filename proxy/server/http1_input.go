package server

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// readBuffer holds any SDK's request whole.
	readBuffer = 1024
	// maxHeadBytes leaves room to read a request that is over one limit, so that
	// the refusal can say which.
	maxHeadBytes = MaxURLBytes + MaxHeaderBytes + 2048
)

var (
	errOverLimit = errors.New("the request is over a limit")
	readers      = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, readBuffer) }}
)

// part is the part of a request that is being read.
type part int

const (
	betweenRequests part = iota
	inHead
	inBody
)

// input reads a connection's requests, within the limits on their size.
type input struct {
	from   io.Reader
	buffer *bufio.Reader // reads from this input
	memory *memory

	part part
	// allowed is how many more bytes may be read for this part.
	allowed int
	// lines counts those read since the last empty one, and inLine is whether
	// the one being read has any text.
	lines  int
	inLine bool
	// err is why reading stopped. The parser would call a cut request malformed.
	err error
}

func (in *input) open(from io.Reader, memory *memory) {
	in.from, in.memory, in.buffer = from, memory, readers.Get().(*bufio.Reader)
	in.buffer.Reset(in)
}

func (in *input) close() {
	in.buffer.Reset(nil)
	readers.Put(in.buffer)
}

// Read keeps from the parser whatever is past a limit, or cannot be paid for.
func (in *input) Read(buffer []byte) (size int, _ error) {
	if in.err == nil && in.allowed <= 0 {
		in.err = errOverLimit
	}
	if in.err != nil {
		return 0, in.err
	}
	size, in.err = in.from.Read(buffer)
	in.allowed -= size

	var refusal *providers.Refusal
	switch received := buffer[:size]; in.part {
	case betweenRequests:
		in.countLines(received)
	case inHead:
		in.countLines(received)
		refusal = in.memory.addHead(received)
	case inBody:
		refusal = in.memory.addBody(received)
	}
	if refusal != nil {
		size, in.err = 0, refusal
	}
	return size, in.err
}

// countLines stops a header of too many lines before net/http has made a map of them.
func (in *input) countLines(received []byte) {
	for line := range bytes.Lines(received) {
		line, ended := bytes.CutSuffix(line, []byte("\n"))
		in.inLine = in.inLine || len(line) > 1 || (len(line) == 1 && line[0] != '\r')
		switch {
		case !ended:
		case !in.inLine:
			in.lines = 0
		default:
			in.lines, in.inLine = in.lines+1, false
		}
	}
	if in.lines > MaxHeaderLines {
		in.allowed = 0
	}
}

// awaitRequest reports whether another request has begun. Old clients end a
// body with an empty line, which is skipped.
func (in *input) awaitRequest() bool {
	if in.part == inBody {
		in.lines, in.inLine = 0, false
	}
	in.part, in.allowed = betweenRequests, maxHeadBytes
	for {
		next, err := in.buffer.Peek(1)
		if err != nil || (next[0] != '\r' && next[0] != '\n') {
			return err == nil
		}
		_, _ = in.buffer.Discard(1) // it is in the buffer
	}
}

// readRequest returns a request with its whole body. After an error no other
// can follow. A *providers.Refusal comes with the request if its head could be
// read; any other error means that the client has gone. interim is where
// "100 Continue" goes.
func (in *input) readRequest(interim io.Writer) (*http.Request, error) {
	in.part = inHead
	received, _ := in.buffer.Peek(in.buffer.Buffered()) // it is in the buffer
	if refusal := in.memory.beginRequest(received); refusal != nil {
		return nil, refusal
	}
	r, err := http.ReadRequest(in.buffer)
	switch {
	case errors.Is(in.err, errOverLimit) && in.lines > MaxHeaderLines:
		return nil, tooManyLines()
	case errors.Is(in.err, errOverLimit):
		return nil, providers.Refuse(providers.ReasonLimit, http.StatusRequestHeaderFieldsTooLarge,
			"the request's URL is over the limit of %d bytes, or its header is over the limit of %d bytes", MaxURLBytes, MaxHeaderBytes)
	case in.err != nil && err != nil:
		return nil, in.err
	case err != nil || r.ProtoMajor != 1:
		return nil, malformed()
	}
	if err := checkHead(r); err != nil || r.ContentLength == 0 {
		return r, err
	}
	return r, in.readBody(r, interim)
}

func (in *input) readBody(r *http.Request, interim io.Writer) error {
	if r.ProtoMinor > 0 && strings.EqualFold(r.Header.Get("Expect"), "100-continue") {
		_, _ = io.WriteString(interim, "HTTP/1.1 100 Continue\r\n\r\n") // if this fails, so does reading
	}
	in.part, in.allowed = inBody, 2*MaxBodyBytes // with room for chunks' framing
	if r.ContentLength < 0 {
		r.Trailer = nil // no cloud has a use for them
		if refusal := in.memory.addTrailers(); refusal != nil {
			return refusal
		}
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, MaxBodyBytes+1))
	r.Body, r.Trailer = io.NopCloser(bytes.NewReader(body)), nil
	switch {
	case len(body) > MaxBodyBytes || errors.Is(in.err, errOverLimit):
		return tooLarge(http.StatusRequestEntityTooLarge, "body", MaxBodyBytes)
	case in.err != nil && err != nil:
		return in.err
	case err != nil:
		return malformed()
	}
	return nil
}
