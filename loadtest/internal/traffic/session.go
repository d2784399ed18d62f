package traffic

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	errLimited = errors.New("429 Too Many Requests")
	// errWrong is a whole reply, so the connection can be used again.
	errWrong = errors.New("wrong reply")
)

// Request is a request without a body, and what its reply must hold.
type Request struct {
	Method  string // GET if empty
	Path    string
	Headers []string // "Name: value"
	Want    string   // a part of the body
	Close   bool     // use a connection for each request, which the server closes
	HangUp  bool     // the same, but the client closes it
	// Before are sent first, one by one. With them, this counts as one request.
	Before []Request
	// Yields names a header in which those that follow carry this reply's body.
	Yields string
}

// Steps returns the requests in the order in which they are sent.
func (r Request) Steps() []Request { return append(slices.Clone(r.Before), r) }

// Wire is the request as it is sent.
func (r Request) Wire() []byte {
	lines := append([]string{cmp.Or(r.Method, "GET") + " " + r.Path + " HTTP/1.1", "Host: 169.254.169.254"}, r.Headers...)
	if r.Close {
		lines = append(lines, "Connection: close")
	}
	return []byte(strings.Join(lines, "\r\n") + "\r\n\r\n")
}

// session is a client's current connection, and its buffers.
type session struct {
	client             Client
	steps              []step
	out, carried, body []byte
	conn               Conn
	reader             *bufio.Reader
	extended           time.Time // when the connection's deadline was last moved
}

// step is a request, made ready to send. head lacks the last, empty line.
type step struct {
	Request
	head, want []byte
}

func newStep(r Request) step {
	return step{r, bytes.TrimSuffix(r.Wire(), []byte("\r\n")), []byte(r.Want)}
}

func newSession(c Client) *session {
	s := &session{client: c, reader: bufio.NewReader(nil)}
	for _, r := range c.Request.Steps() {
		s.steps = append(s.steps, newStep(r))
	}
	return s
}

func (s *session) hangUp() {
	if s.conn != nil {
		s.conn.Close()
		s.conn = nil
	}
}

// exchange sends each step once.
func (s *session) exchange(now time.Time) error {
	if s.client.NextPath != nil {
		request := s.client.Request
		request.Path = s.client.NextPath()
		s.steps[len(s.steps)-1] = newStep(request)
	}
	s.carried = s.carried[:0]
	for i := range s.steps {
		step := &s.steps[i]
		if err := s.send(step, now); err != nil {
			return err
		}
		if step.Yields != "" {
			s.carried = fmt.Appendf(s.carried, "%s: %s\r\n", step.Yields, s.body)
		}
	}
	return nil
}

// send sends a request and checks its reply.
func (s *session) send(step *step, now time.Time) error {
	if s.conn == nil {
		conn, err := s.client.Dial()
		if err != nil {
			return err
		}
		s.conn, s.extended = conn, time.Time{}
		s.reader.Reset(conn)
	}
	if now.Sub(s.extended) > time.Second {
		s.extended = now
		if err := s.conn.SetDeadline(now.Add(replyTimeout)); err != nil {
			return err
		}
	}
	s.out = append(append(append(s.out[:0], step.head...), s.carried...), "\r\n"...)
	if _, err := s.conn.Write(s.out); err != nil {
		return fmt.Errorf("send a request: %w", err)
	}
	status, closing, err := s.readReply()
	if err != nil {
		return fmt.Errorf("read a reply: %w", err)
	}
	if closing || step.Close {
		_, _ = s.reader.Peek(1) // the side that closes first holds the port for a minute
		s.hangUp()
	} else if step.HangUp {
		s.hangUp()
	}
	switch {
	case status == 429:
		return errLimited
	case status != 200 || !bytes.Contains(s.body, step.want):
		return fmt.Errorf("%w to %s: %d %.200q", errWrong, step.Path, status, s.body)
	}
	return nil
}

// readReply reads a reply that has a Content-Length into s.body.
func (s *session) readReply() (status int, closing bool, err error) {
	line, err := s.reader.ReadSlice('\n')
	if err != nil {
		return 0, false, err
	}
	const prefix = len("HTTP/1.1 ")
	if status, err = strconv.Atoi(string(line[min(prefix, len(line)):min(prefix+3, len(line))])); err != nil {
		return 0, false, fmt.Errorf("%q is no status line", line)
	}
	length := -1
	for len(line) > len("\r\n") {
		if line, err = s.reader.ReadSlice('\n'); err != nil {
			return 0, false, err
		}
		if value, found := bytes.CutPrefix(line, []byte("Content-Length: ")); found {
			length, _ = strconv.Atoi(string(bytes.TrimSpace(value)))
		}
		closing = closing || string(line) == "Connection: close\r\n"
	}
	if length < 0 || length > 1<<20 {
		return 0, false, errors.New("the Content-Length is missing or absurd")
	}
	s.body = slices.Grow(s.body[:0], length)[:length]
	_, err = io.ReadFull(s.reader, s.body)
	return status, closing, err
}
