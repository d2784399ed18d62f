package upgrade

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

// The lock can be free for a moment while a process that is dying, or that is about to take the
// lock, still holds the ports. So a port that is in use is retried for a second.
const (
	bindAttempts = 20
	bindInterval = 50 * time.Millisecond
)

// process is this process's side of the handovers.
type process struct {
	Config
	lock      dirLock
	listeners listeners
	// The process has these sockets only while it is active.
	handover, control socketFile
	// old is the connection to the process that this process stands by for, or took over from.
	old *connection
	// wasActive is set once the process has served. From then on it never asks to take over, and only
	// takes the lock if that is free. Otherwise two processes would hand the node back and forth.
	wasActive bool
}

// claim is the request of a new process to take over.
type claim struct {
	*connection
	// addrs are the addresses that the new process will listen on.
	addrs []netip.AddrPort
}

// Run serves or stands by until ctx ends or Serve fails.
func Run(ctx context.Context, cfg Config) error {
	p := &process{Config: cfg, lock: dirLock{dir: cfg.Dir}, listeners: listeners{}}
	defer p.lock.unlock()
	defer p.listeners.keepOnly(nil)
	defer func() { p.old.close() }()
	for {
		if err := p.awaitLock(ctx); err != nil || ctx.Err() != nil {
			return err
		}
		if err := p.beActive(ctx); err != nil {
			return err
		}
		if cfg.Retired != nil && cfg.Retired.Reached() {
			p.listeners.keepOnly(nil)
			<-ctx.Done()
		}
	}
}

// awaitLock stands by until this process has the lock and its ports, or ctx ends.
func (p *process) awaitLock(ctx context.Context) error {
	for failedBinds, failedDials := 0, 0; ctx.Err() == nil; {
		held, err := p.lock.try()
		if err != nil {
			return err
		}
		if held {
			err := p.listeners.bind(p.Addrs)
			if failedBinds++; !errors.Is(err, syscall.EADDRINUSE) || failedBinds > bindAttempts {
				return err
			}
			p.lock.unlock()
			time.Sleep(bindInterval)
			continue
		}
		p.old.close()
		if p.old, err = dialActive(ctx, p.Dir); err == nil {
			failedDials = 0
			p.standBy(ctx, p.old)
			continue
		}
		// Usually the other process has just taken the lock, and is about to listen.
		if failedDials++; failedDials == int(repairTimeout/retryInterval) {
			p.Logger.Error("the running proxy does not answer on its handover socket; stop it, and this one takes its place", zap.Error(err))
		}
		time.Sleep(retryInterval)
	}
	return nil
}

// standBy copies the active process's listeners and state, and asks to take over once this process is ready.
// It returns when the lock may be free: either the active process has freed it for this process, or
// the connection has ended.
func (p *process) standBy(ctx context.Context, active *connection) {
	defer context.AfterFunc(ctx, active.close)()
	offer, err := active.expect(stepOffer)
	if err != nil {
		return
	}
	compatible := slices.Contains(offer.Versions, version) || slices.Contains(offer.Versions, version1)
	if compatible {
		p.listeners.adopt(offer, p.Addrs)
	} else {
		p.Logger.Error("the running proxy's release cannot hand over to this one; stop it, and this one takes its place",
			zap.Ints("itsVersions", offer.Versions), zap.Int("ourVersion", version))
	}
	offer.closeFiles()
	var preparing sync.WaitGroup
	defer preparing.Wait() // a snapshot that is on its way is still worth having
	connected, disconnect := context.WithCancel(ctx)
	defer disconnect()
	if p.wasActive {
		p.OnStandBy()
	} else {
		preparing.Go(func() {
			wasReady := p.Ready.Reached()
			p.restore(ctx)
			if !compatible {
				return
			}
			p.Logger.Info("another proxy is running; taking over from it once ready")
			if !p.Ready.Await(connected) {
				return
			}
			if !wasReady { // the active process has gone on serving, and may have fetched more credentials
				p.restore(ctx)
			}
			// An error is ignored, because expect fails too if the active process has died.
			_ = active.send(message{Step: stepClaim, Addrs: slices.Concat(p.Addrs, p.AlsoClaimed)})
		})
	}
	_, _ = active.expect(stepUnlocked)
}

func (p *process) restore(ctx context.Context) {
	if p.Restore == nil {
		return
	}
	snapshot, err := fetchSnapshot(ctx, p.Dir)
	if err != nil && ctx.Err() == nil {
		p.Logger.Warn("got no snapshot from the running proxy; fetching credentials anew", zap.Error(err))
	}
	p.Restore(snapshot)
}

// beActive serves until ctx ends or a new process takes over. After a takeover, it waits for as
// long as the new process is active.
func (p *process) beActive(ctx context.Context) error {
	// disconnect closes the connections of the processes that stand by, which makes them try the lock.
	connected, disconnect := context.WithCancel(context.Background())
	defer disconnect()
	claims := make(chan claim)
	p.handover = socketFile{network: handoverNetwork, name: handoverSocket, serve: func(l net.Listener) { p.accept(connected, l, claims) }}
	p.control = socketFile{network: "unix", name: ControlSocket, serve: p.ServeControl}
	next, err := p.serve(ctx, claims)
	defer next.close()
	if next.connection == nil || err != nil {
		p.lock.unlock()
		return err
	}
	defer context.AfterFunc(ctx, next.close)()

	// Listeners that the new process does not share are closed, since they may conflict with its own
	// addresses.
	p.listeners.keepOnly(next.addrs)
	p.lock.unlock()
	p.old.close()
	_ = next.send(message{Step: stepUnlocked}) // if the new process has died, expect fails too
	// The other processes learn of the change only once the new process holds the lock,
	// so that none of them takes it first.
	if _, err := next.expect(stepServing); err == nil {
		p.Logger.Info("handed over to a new process; standing by until stopped")
		disconnect()
		p.OnStandBy()
		_, _ = io.Copy(io.Discard, next.conn) // returns when the new process has ended
	}
	return nil
}

// serve runs Serve, and keeps the directory's files in place meanwhile. If it stops for a
// new process, it returns the claim of that process.
func (p *process) serve(ctx context.Context, claims <-chan claim) (claim, error) {
	defer p.handover.close()
	defer p.control.close()
	if err := p.openSockets(); err != nil {
		return claim{}, err
	}
	if p.wasActive {
		p.Logger.Warn("the process that took over has ended; answering pods again")
	}
	p.wasActive = true

	var keeping sync.WaitGroup
	defer keeping.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	keeping.Go(func() { p.keepFiles(ctx, stop) })
	served, tookOver := make(chan error, 1), lifecycle.NewMilestone()
	go func() { served <- p.Serve(ctx, p.listeners.share(p.Addrs), tookOver.Reach) }()

	select {
	case err := <-served:
		return claim{}, err
	case <-tookOver.Done():
		_ = p.old.send(message{Step: stepServing}) // there may be no old process
	}
	select {
	case err := <-served:
		return claim{}, err
	case next := <-claims:
		stop()
		return next, <-served
	}
}

// accept makes an offer to each process that connects. The connections last until ctx ends.
func (p *process) accept(ctx context.Context, listener net.Listener, claims chan<- claim) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(retryInterval) // out of descriptors, for now
			continue
		}
		other := &connection{conn.(*net.UnixConn)}
		if other.offer(p.listeners, p.ServesPods) != nil {
			other.close()
			continue
		}
		go p.answer(ctx, other, claims)
	}
}

// answer sends a snapshot, or passes a claim on to serve, which then owns the connection.
func (p *process) answer(ctx context.Context, other *connection, claims chan<- claim) {
	keepOpen := context.AfterFunc(ctx, other.close)
	request, err := other.expect(stepClaim, stepSnapshot)
	if err == nil && request.Step == stepSnapshot {
		_ = other.sendSnapshot(p.Snapshot()) // the receiver reports a failure
	}
	if keepOpen() && err == nil && request.Step == stepClaim {
		select {
		case claims <- claim{other, request.Addrs}:
			return
		case <-ctx.Done():
		}
	}
	other.close()
}
