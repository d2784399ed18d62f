package server

import (
	"errors"
	"net"
	"runtime"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
)

const (
	// excessLifetime is how long a connection over the limit is kept, so that its
	// request can be read and refused in the cloud's own words.
	excessLifetime = time.Second
	acceptPause    = 100 * time.Millisecond
	// maxLeaving bounds the connections that were turned away, and have yet to take the refusal.
	maxLeaving = 128
)

// Serve accepts connections until the listener is closed. They are all from one peer
// or, if that is nil, each from its source address. It may run for many listeners at once.
func (s *Server) Serve(listener net.Listener, peer broker.Peer) {
	for failing := false; ; {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			s.cfg.Yield()
			// A listener that is one peer's own can be left waiting without delaying another.
			if a := s.admit(socket.(*net.TCPConn), peer); peer != nil && a.accepts != nil {
				time.Sleep(a.accepts.Reserve().Delay())
			}
		case errors.Is(err, net.ErrClosed):
			return
		default: // out of descriptors or memory, for now
			if !failing {
				s.cfg.Logger.Error("cannot accept a connection; trying again", zap.Error(err))
			}
			time.Sleep(acceptPause)
		}
		failing = err != nil
	}
}

// admit holds the connection's peer to its share of connections, and returns its account.
func (s *Server) admit(accepted *net.TCPConn, peer broker.Peer) *account {
	if peer == nil {
		peer = broker.Address(accepted.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap().WithZone(""))
	}
	c := s.newConn(accepted, peer)
	if refusal := c.admission(); refusal != nil {
		c.turnAway(refusal)
		return c.account
	}
	go func() {
		if !s.accounts.crowded() {
			growStack()
		}
		c.serve()
	}()
	return c.account
}

// growStack gives a new goroutine the stack that a request needs in one step, while
// there is little to copy. Otherwise it is copied twice or more, from deep inside.
//
//go:noinline
func growStack() {
	var room [5 << 10]byte
	runtime.KeepAlive(&room)
}

// admission counts the connection, or says why it cannot even be read.
func (c *conn) admission() *providers.Refusal {
	if !c.server.accounts.join(c) {
		return c.excess
	}
	if refusal := c.Hold(IdleCost); refusal != nil {
		c.server.accounts.leave(c)
		return refusal
	}
	patience := RequestTimeout
	if c.excess != nil {
		patience = excessLifetime
	}
	c.http.Store(NewConn(&c.socket, c, patience))
	return nil
}

// turnAway waits for nothing, since the refusal fits in a new socket's buffer.
func (c *conn) turnAway(refusal *providers.Refusal) {
	var reply Response
	c.refuseUnread(&reply, refusal)
	_ = reply.Send(&c.socket, nil, true) // fails only when the pod has gone
	select {
	case c.server.leaving <- struct{}{}:
		go func() {
			c.socket.finish()
			<-c.server.leaving
		}()
	default:
		c.socket.abort()
	}
}
