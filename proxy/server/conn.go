package server

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/go-chi/chi/v5"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
)

// conn is a pod's connection. It is the Handler of its requests, and the
// http.ResponseWriter that the routes are given.
type conn struct {
	socket  socket
	server  *Server
	peer    broker.Peer
	account *account
	// excess is set on a connection over the limit.
	excess *providers.Refusal
	// held is its part of the budget, unless it was evicted. The lock of accounts guards both.
	held    int
	evicted bool

	http atomic.Pointer[Conn]
	// ctx is the context of its requests, and ends when it is aborted.
	ctx     context.Context
	cancel  context.CancelFunc
	routing chi.Context

	// Response is the reply in progress, and started is when its request was read.
	*Response
	started time.Time
}

// connOf returns the connection that a route is answering.
func connOf(w http.ResponseWriter) *conn { return w.(*conn) }

func (s *Server) newConn(accepted *net.TCPConn, peer broker.Peer) *conn {
	c := &conn{socket: socket{TCPConn: accepted}, server: s, peer: peer}
	// Given a routing context, chi does not copy each request to add one.
	c.ctx, c.cancel = context.WithCancel(context.WithValue(context.Background(), chi.RouteCtxKey, &c.routing))
	return c
}

// serve answers requests until the connection ends.
func (c *conn) serve() {
	loop, resting := c.http.Load(), false
	defer func() {
		if cause := recover(); cause != nil {
			c.server.cfg.Logger.Error("a request broke the handler, which is a fault in imds-proxy", zap.Any("panic", cause), zap.Stack("stack"))
		}
		if !resting {
			loop.Release()
			c.socket.finish()
			c.cancel()
			c.server.accounts.leave(c)
		}
	}()
	for loop.ServeNext() {
		// A goroutine keeps the stack that it grew. Thousands of those would fill the budget.
		if resting = c.server.accounts.crowded(); resting {
			loop.Rest()
			go c.serve()
			return
		}
	}
}

// abort ends the connection and its request at once.
func (c *conn) abort() {
	c.socket.abort()
	c.cancel()
}

func (c *conn) busy() bool {
	loop := c.http.Load()
	return loop != nil && loop.Busy()
}

// Answer is part of Handler.
func (c *conn) Answer(w *Response, r *http.Request, refusal *providers.Refusal) (last bool) {
	c.server.cfg.Yield()
	if refusal != nil {
		c.server.pace(c.account)
	}
	c.Response, c.started = w, time.Now()
	if r == nil {
		c.refuseUnread(w, refusal)
		return true
	}
	*r = *r.WithContext(c.ctx)
	if refusal != nil {
		c.server.refuse(c, r, refusal)
	} else {
		c.server.router.ServeHTTP(c, r)
	}
	c.routing = chi.Context{} // it would keep the request's first line while the connection is idle
	return c.excess != nil || c.server.retiring.Load()
}

// refuseUnread words the refusal of a connection on which no request could be read.
func (c *conn) refuseUnread(w *Response, refusal *providers.Refusal) {
	outcome := c.server.cfg.Broker.Refuse(nil, c.peer, refusal)
	c.server.count(c.account, outcome, "")
	w.Header().Set(reasonHeader, string(refusal.Reason))
	w.Set(outcome.Reply.Status, outcome.Reply.Header, outcome.Reply.Body)
}
