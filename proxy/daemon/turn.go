package daemon

import (
	"context"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// handshakeTime is for the connections that were being opened when a successor
	// took their pod over.
	handshakeTime = 50 * time.Millisecond
	// removalTime is far longer than uninstall takes to clean the most pods that a node has.
	removalTime = 20 * time.Second
)

// serve runs while this process is the active one. Only that one writes rules,
// so two never fight over them.
func (d *Daemon) serve(ctx context.Context, listeners []net.Listener, tookOver func()) error {
	d.server.SetRetiring(false)
	defer d.server.SetRetiring(true)
	defer d.active.Store(false)

	group, ctx := errgroup.WithContext(ctx)
	plain, forAdmin := listeners[:len(listeners)-1], listeners[len(listeners)-1]
	for _, listener := range plain {
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		group.Go(func() error {
			d.server.Serve(listener, nil)
			return nil
		})
	}
	group.Go(func() error {
		return Serve(ctx, forAdmin, Handler(d.health.Stuck, d.Readiness, d.registry))
	})
	group.Go(func() error {
		defer tookOver() // a removal may end the writing early, and must then be let in
		return d.writeRules(ctx, func() {
			d.active.Store(true)
			d.serving.Reach()
			tookOver()
		})
	})
	return group.Wait()
}

// writeRules keeps the fence and the pods' rules, until ctx ends or they are released.
// It calls written once it has tried to install both, for the pods that are running.
func (d *Daemon) writeRules(ctx context.Context, written func()) error {
	d.writing.Lock()
	defer d.writing.Unlock()
	if d.released.Err() != nil {
		return nil
	}
	ctx, stop := context.WithCancel(ctx)
	defer context.AfterFunc(d.released, stop)()
	var keeping sync.WaitGroup
	defer keeping.Wait()
	defer stop()
	// Pods do not wait for the fence, which may have to dial the real service.
	installed := make(chan struct{})
	keeping.Go(func() { d.keepFence(ctx, installed) })
	done := func() {
		<-installed
		written()
	}
	if d.network != nil {
		return d.network.run(ctx, done)
	}
	done()
	<-ctx.Done()
	return nil
}

// standBy lets go of all that this process holds in pods, since it would keep their
// namespaces alive after they have ended.
func (d *Daemon) standBy() {
	if d.network != nil {
		time.Sleep(handshakeTime)
		d.leavePods()
		go d.server.Drain()
	}
}

func (d *Daemon) leavePods() {
	if d.network != nil {
		d.network.Close()
	}
}

// Release returns once this process will write no more rules. It goes on answering
// while they are removed, and asks pods to close their connections.
func (d *Daemon) Release() {
	d.release()
	d.writing.Lock()
	defer d.writing.Unlock()
	d.log.Warn("the interception rules are being removed on request, and are no longer kept; restart the proxy to put them back")
	if d.network != nil {
		d.server.SetRetiring(true)
		go d.server.Drain()
		time.AfterFunc(removalTime, d.standBy)
	}
}
