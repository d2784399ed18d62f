package upgrade

import (
	"net"
	"net/netip"
	"sync"
	"time"
)

// successor is a ready process that asks to take over.
type successor struct {
	peer *peer
	// shared are the addresses that it will listen on.
	shared []netip.AddrPort
}

// offers answers the handover socket while the process is active.
type offers struct {
	listener   *Listener
	cfg        Config
	successors chan successor
	// stopped is closed when no more offers are made; peers is then settled.
	stopped chan struct{}
	peers   sync.Map // of *peer
	waiting sync.WaitGroup
}

func startOffers(cfg Config, offered sockets) (*offers, error) {
	listener, err := cfg.Dir.NewListener(network, HandoverSocket)
	if err != nil {
		return nil, err
	}
	o := &offers{listener: listener, cfg: cfg, successors: make(chan successor), stopped: make(chan struct{})}
	go o.accept(offered)
	return o, nil
}

func (o *offers) accept(offered sockets) {
	defer close(o.stopped)
	for {
		conn, err := o.listener.Accept()
		if isClosed(err) {
			return
		}
		if err != nil {
			time.Sleep(retryPause) // out of descriptors, for now
			continue
		}
		other := &peer{conn.(*net.UnixConn)}
		if other.offer(offered, o.cfg) != nil {
			other.close()
			continue
		}
		o.peers.Store(other, struct{}{})
		o.waiting.Go(func() { o.answer(other) })
	}
}

func (o *offers) answer(other *peer) {
	request, err := other.expect(stepClaim, stepSnapshot)
	if err == nil && request.Step == stepClaim {
		select {
		case o.successors <- successor{other, request.Addrs}:
		case <-o.stopped:
		}
		return
	}
	if err == nil && o.cfg.Snapshot != nil {
		_ = other.sendSnapshot(o.cfg.Snapshot()) // the receiver reports a failure
	}
	other.close()
	o.peers.Delete(other)
}

func (o *offers) stop() {
	_ = o.listener.Close()
	<-o.stopped
}

// closeAllBut tells the other processes that this one is no longer active.
func (o *offers) closeAllBut(spared *peer) {
	for other := range o.peers.Range {
		if other != spared {
			other.(*peer).close()
		}
	}
}

func (o *offers) close() {
	o.stop()
	o.closeAllBut(nil)
	o.waiting.Wait()
}
