// This file serves HTTP/1.1 on one connection, within limits of size and
// time, and says how much memory the connection holds.
//
// Requests are parsed by net/http, but not served by http.Server: every reply
// here is whole before it is sent, and what http.Server does to allow otherwise
// costs more than answering.

package server

import (
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Socket is a client's connection.
type Socket interface {
	io.ReadWriter
	CloseWrite() error
	SetDeadline(time.Time) error
	// Unacknowledged counts the bytes that the kernel still holds to send.
	Unacknowledged() int
}

// Handler answers the requests of one connection.
type Handler interface {
	// Answer fills in the reply, and reports whether it is to be the last. If a
	// refusal is given, the reply must word it; the request is then nil if none
	// could be read.
	Answer(w *Response, r *http.Request, refusal *providers.Refusal) (last bool)
	// Hold is told how many bytes of memory the connection takes from now on. It
	// may refuse an increase, which ends the connection.
	Hold(bytes int) *providers.Refusal
}

// Conn is the server's side of a connection. One goroutine at a time may use it,
// but any may call Busy.
type Conn struct {
	socket  Socket
	handler Handler
	in      input
	reply   Response
	clock   watchdog
	memory  memory
	// busy is set from a request's first byte until its reply is sent.
	busy atomic.Bool
	used bool
}

// NewConn gives the client patience to send its first request. Release must follow.
func NewConn(socket Socket, handler Handler, patience time.Duration) *Conn {
	c := &Conn{socket: socket, handler: handler, memory: memory{hold: handler.Hold}}
	c.in.open(socket, &c.memory)
	c.clock.start(patience, func() { _ = socket.SetDeadline(time.Now()) })
	return c
}

// Release frees what the connection took. It leaves the socket open.
func (c *Conn) Release() {
	c.clock.stop()
	c.in.close()
}

// Busy reports whether a request is in progress.
func (c *Conn) Busy() bool { return c.busy.Load() }

// ServeNext waits for a request and answers it. It reports whether another may follow.
func (c *Conn) ServeNext() bool {
	if !c.in.awaitRequest() {
		return false
	}
	c.busy.Store(true)
	if c.used {
		c.clock.allow(RequestTimeout)
	}
	c.used = true
	if !c.exchange() {
		return false
	}
	c.busy.Store(false)
	c.clock.allow(idleTimeout)
	c.memory.endRequest()
	return true
}

// Rest says that the next request will be awaited on a new goroutine, and so
// without the stack that the last one grew.
func (c *Conn) Rest() { c.memory.dropStack() }

func (c *Conn) exchange() bool {
	r, err := c.in.readRequest(c.socket)
	refusal, _ := errors.AsType[*providers.Refusal](err)
	if err != nil && refusal == nil {
		return false
	}
	c.clock.allow(answerTimeout)
	last := c.handler.Answer(&c.reply, r, refusal)
	if refusal == nil {
		if refusal = c.memory.addReply(len(c.reply.body), c.socket); refusal != nil {
			c.reply.reset()
			c.handler.Answer(&c.reply, r, refusal)
		}
	}

	last = last || refusal != nil || r.Close
	c.clock.allow(replyTimeout)
	err = c.reply.Send(c.socket, r, last)
	if err == nil && last && (refusal != nil || c.in.buffer.Buffered() > 0) {
		c.linger()
	}
	return err == nil && !last
}

// linger lets a refused client go on sending for a moment. Closing on unread
// bytes would reset the connection, and could take the refusal with it.
func (c *Conn) linger() {
	if c.socket.CloseWrite() == nil {
		_ = c.socket.SetDeadline(time.Now().Add(lingerTime))
		for left := maxLingerBytes; left > 0; left -= readBuffer {
			c.in.buffer.Reset(c.socket)
			if _, err := c.in.buffer.Discard(readBuffer); err != nil {
				return
			}
		}
	}
}
