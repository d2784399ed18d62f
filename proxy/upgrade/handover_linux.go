package upgrade

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
)

// The lock can be free for a moment while a process that is dying, or that is about to
// take the lock, still holds the ports. So a port that is in use is tried for a second.
const (
	bindAttempts = 20
	bindInterval = 50 * time.Millisecond
)

// process is this process's side of the handovers.
type process struct {
	Config
	lock      dirLock
	listeners listeners
	// old is the process that has handed over to this process, if there is one.
	old *peer
	// wasActive is set once the process has served. From then on it takes only a free
	// lock, or two processes would hand the node back and forth.
	wasActive bool
}

// claim is the request of a new process to take over.
type claim struct {
	*peer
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
		select {
		case <-cfg.Retired:
			p.listeners.keepOnly(nil)
			<-ctx.Done()
		default:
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
		active, err := dialActive(ctx, p.Dir)
		if err != nil {
			// As a rule, the other process has just taken the lock, and is about to listen.
			if failedDials++; failedDials == int(repairTimeout/retryInterval) {
				p.Logger.Error("the running proxy does not answer on its handover socket; stop it, and this one takes its place", zap.Error(err))
			}
			time.Sleep(retryInterval)
			continue
		}
		failedDials, p.old = 0, active
		if p.standBy(ctx, active) != nil {
			active.close()
		}
	}
	return nil
}

// standBy copies the active process's listeners, and claims the node once this process
// is ready. It returns nil if the active process has freed the lock for this process, and
// an error if the connection has ended, after which the lock may be free too.
func (p *process) standBy(ctx context.Context, active *peer) error {
	defer context.AfterFunc(ctx, active.close)()
	offer, err := active.expect(stepOffer)
	if err != nil {
		return err
	}
	compatible := slices.Contains(offer.Versions, version) || slices.Contains(offer.Versions, version1)
	if compatible {
		p.listeners.adopt(offer.Addrs, offer.files, p.Addrs)
	} else {
		offer.closeFiles()
		p.Logger.Error("the running proxy's release cannot hand over to this one; stop it, and this one takes its place",
			zap.Ints("itsVersions", offer.Versions), zap.Int("ourVersion", version))
	}
	var ready <-chan struct{}
	if p.wasActive {
		p.OnStandBy()
	} else if compatible {
		ready = p.Ready
		p.Logger.Info("another proxy is running; taking over from it once ready")
	}

	unlocked := make(chan error, 1)
	go func() {
		_, err := active.expect(stepUnlocked)
		unlocked <- err
	}()
	select {
	case <-ready:
		_ = active.send(message{Step: stepClaim, Addrs: p.Addrs}) // if the process has died, expect fails too
		return <-unlocked
	case err := <-unlocked:
		return err
	}
}

// beActive serves until ctx ends or a new process takes over. In the second case it
// then waits for as long as the new process is active.
func (p *process) beActive(ctx context.Context) error {
	standbys := newStandbys(p)
	defer standbys.disconnect()
	next, err := p.serve(ctx, standbys)
	if next.peer == nil || err != nil {
		p.lock.unlock()
		next.close()
		return err
	}
	defer next.close()
	defer context.AfterFunc(ctx, next.close)()

	// A port that the new process does not share may be in the way of its own ports.
	p.listeners.keepOnly(next.addrs)
	p.lock.unlock()
	p.old.close()
	if next.send(message{Step: stepUnlocked}) != nil {
		return nil // the new process has died, and the lock is free again
	}
	// The other processes learn of the change only once the new process holds the lock,
	// so that none of them takes it first.
	if _, err := next.expect(stepServing); err == nil {
		p.Logger.Info("handed over to a new process; standing by until stopped")
		standbys.disconnect()
		p.OnStandBy()
		next.awaitEnd()
	}
	return nil
}

// serve runs Serve, and keeps the directory's files in place meanwhile. If it stops for a
// new process, it returns the claim of that process.
func (p *process) serve(ctx context.Context, standbys *standbys) (claim, error) {
	files := &activeFiles{
		dir: p.Dir, key: p.Key, lock: &p.lock, log: p.Logger,
		handover: socketFile{network: handoverNetwork, name: handoverSocket, serve: standbys.accept},
		control:  socketFile{network: "unix", name: ControlSocket, serve: p.ServeControl},
	}
	defer files.closeSockets()
	if err := files.openSockets(); err != nil {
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
	keeping.Go(func() { files.keep(ctx, stop) })
	served, tookOver := make(chan error, 1), make(chan struct{}, 1)
	go func() {
		served <- p.Serve(ctx, p.listeners.share(p.Addrs), sync.OnceFunc(func() { tookOver <- struct{}{} }))
	}()

	var claims <-chan claim
	for {
		select {
		case <-tookOver:
			_ = p.old.send(message{Step: stepServing}) // there may be no old process
			claims = standbys.claims
		case err := <-served:
			return claim{}, err
		case next := <-claims:
			stop()
			return next, <-served
		}
	}
}

// standbys answers the processes that connect to the active process.
type standbys struct {
	active *process
	claims chan claim
	// connected ends when the other processes are told that this one is no longer active.
	connected  context.Context
	disconnect context.CancelFunc
}

func newStandbys(active *process) *standbys {
	s := &standbys{active: active, claims: make(chan claim)}
	s.connected, s.disconnect = context.WithCancel(context.Background())
	return s
}

func (s *standbys) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(retryInterval) // out of descriptors, for now
			continue
		}
		other := &peer{conn.(*net.UnixConn)}
		if other.offer(s.active.listeners, s.active.ServesPods) != nil {
			other.close()
			continue
		}
		go s.answer(other)
	}
}

// answer sends a snapshot, or passes a claim on to serve, which then owns the connection.
func (s *standbys) answer(other *peer) {
	keepOpen := context.AfterFunc(s.connected, other.close)
	request, err := other.expect(stepClaim, stepSnapshot)
	if err == nil && request.Step == stepSnapshot {
		_ = other.sendSnapshot(s.active.Snapshot()) // the receiver reports a failure
	}
	if keepOpen() && err == nil && request.Step == stepClaim {
		select {
		case s.claims <- claim{other, request.Addrs}:
			return
		case <-s.connected.Done():
		}
	}
	other.close()
}
