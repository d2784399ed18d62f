package upgrade

import (
	"context"
	"errors"
	"net"
	"slices"
	"syscall"
	"time"

	"go.uber.org/zap"
)

// bindPatience covers the moment in which the lock is free while a process that
// is about to take it, or to finish dying, still holds the ports.
const bindPatience = time.Second

type process struct {
	Config
	lock    Lock
	sockets sockets
	// wasActive is set once the process has served. From then on it takes only a
	// free lock, or two processes would pass the sockets back and forth.
	wasActive bool
	// unanswered counts the attempts in a row to reach the lock's holder.
	unanswered int
}

// Run serves or stands by until ctx ends or Serve fails.
func Run(ctx context.Context, cfg Config) error {
	p := &process{Config: cfg, lock: Lock{Dir: cfg.Dir}, sockets: sockets{}}
	defer p.lock.Release()
	defer p.sockets.keepOnly(nil)

	var (
		predecessor *peer // which is active, or has just released the sockets to us
		portsTaken  time.Time
	)
	defer func() { predecessor.close() }()
	for ctx.Err() == nil {
		switch held, err := p.lock.Try(); {
		case err != nil:
			return err
		case !held:
			predecessor.close()
			predecessor = p.standBy(ctx)
			continue
		}
		if err := p.sockets.bind(cfg.Addrs); err != nil {
			p.lock.Release()
			if portsTaken.IsZero() {
				portsTaken = time.Now()
			}
			if !errors.Is(err, syscall.EADDRINUSE) || time.Since(portsTaken) > bindPatience {
				return err
			}
			time.Sleep(5 * retryPause)
			continue
		}
		portsTaken = time.Time{}
		if err := p.beActive(ctx, predecessor); err != nil {
			return err
		}
		select {
		case <-cfg.Retired:
			p.sockets.keepOnly(nil)
			<-ctx.Done()
		default:
		}
	}
	return nil
}

// beActive serves until ctx ends or a successor takes over, and then waits for
// as long as that successor is active.
func (p *process) beActive(ctx context.Context, predecessor *peer) error {
	offers, err := startOffers(p.Config, p.sockets)
	if err != nil {
		return err
	}
	defer offers.close()
	control, err := p.Dir.NewListener("unix", ControlSocket)
	if err != nil {
		return err
	}
	defer control.Close()
	if p.wasActive {
		p.Logger.Warn("the process that took over has ended; answering pods again")
	}
	p.wasActive = true

	next, err := p.serve(ctx, offers, control, predecessor)
	offers.stop()
	if next.peer == nil || err != nil {
		p.lock.Release()
		return err
	}

	// A port that the successor does not share may be in the way of its own.
	p.sockets.keepOnly(next.shared)
	p.lock.Release()
	predecessor.close()
	defer next.peer.close()
	defer context.AfterFunc(ctx, next.peer.close)()
	if next.peer.send(message{Step: stepReleased}) != nil {
		return nil // the successor has died, and the lock is free again
	}
	// Those who stand by learn of the change only once the successor holds the
	// lock, so that none of them takes it first.
	if _, err := next.peer.expect(stepServing); err == nil {
		p.Logger.Info("handed over to a new process; standing by until stopped")
		offers.closeAllBut(next.peer)
		p.notifyStandBy()
		next.peer.awaitEnd()
	}
	return nil
}

// serve runs Serve and keeps the directory's files in place. It returns the
// successor, if that is why it has stopped.
func (p *process) serve(ctx context.Context, offers *offers, control *Listener, predecessor *peer) (successor, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	served, tookOver := make(chan error, 1), make(chan struct{}, 1)
	sockets := Sockets{TCP: p.sockets.share(p.Addrs), Control: control, TookOver: func() { tookOver <- struct{}{} }}
	go func() { served <- p.Serve(ctx, sockets) }()

	files := &files{Config: p.Config, lock: &p.lock, handover: offers.listener, control: control}
	check := time.NewTicker(checkInterval)
	defer check.Stop()
	var successors <-chan successor
	for {
		select {
		case <-tookOver:
			_ = predecessor.send(message{Step: stepServing}) // it may be dead, or never have been
			successors = offers.successors
		case err := <-served:
			return successor{}, err
		case next := <-successors:
			stop()
			return next, <-served
		case <-check.C:
			if ctx.Err() == nil && !files.keep(ctx) {
				p.Logger.Warn("the state directory was emptied, and another process has become active; standing by")
				stop()
			}
		}
	}
}

func (p *process) notifyStandBy() {
	if p.OnStandBy != nil {
		p.OnStandBy()
	}
}

// standBy copies the active process's sockets, and returns when the lock may be
// free. If that process released it for us, it is returned.
func (p *process) standBy(ctx context.Context) *peer {
	conn, err := p.Dir.Dial(ctx, network, HandoverSocket)
	if err != nil {
		// As a rule it has just taken the lock, and is yet to listen.
		if p.unanswered++; p.unanswered == int(filesPatience/retryPause) {
			p.Logger.Error("the running proxy does not answer on its handover socket; stop it, and this one takes its place", zap.Error(err))
		}
		time.Sleep(retryPause)
		return nil
	}
	p.unanswered = 0
	active := &peer{conn.(*net.UnixConn)}
	defer context.AfterFunc(ctx, active.close)()

	offer, err := active.expect(stepOffer)
	if err != nil {
		active.close()
		return nil
	}
	ready := p.Ready
	if slices.Contains(offer.Versions, version) || slices.Contains(offer.Versions, nodeListenerVersion) {
		p.sockets.adopt(offer.Addrs, offer.files, p.Addrs)
	} else {
		offer.closeFiles()
		ready = nil
		p.Logger.Error("the running proxy's release cannot hand over to this one; stop it, and this one takes its place",
			zap.Ints("itsVersions", offer.Versions), zap.Int("ourVersion", version))
	}
	if p.wasActive {
		ready = nil
		p.notifyStandBy()
	} else if ready != nil {
		p.Logger.Info("another proxy is running; taking over from it once ready")
	}

	released := make(chan error, 1)
	go func() {
		_, err := active.expect(stepReleased)
		released <- err
	}()
	select {
	case <-ready:
		_ = active.send(message{Step: stepClaim, Addrs: p.Addrs}) // its death shows in released
		err = <-released
	case err = <-released:
	}
	if err != nil {
		active.close()
		return nil
	}
	return active
}
