package podnet

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

const (
	// repairInterval is the least time between two repairs of one namespace, so that
	// a pod that keeps flushing its rules costs next to nothing.
	repairInterval = 400 * time.Millisecond
	// A namespace's first passes come sooner, since the runtime is still setting it up.
	setupPasses, setupInterval = 8, 25 * time.Millisecond
	// maxRetryInterval is how far the attempts on a namespace that fails back off.
	maxRetryInterval = 10 * time.Second
	// slowPass is how long others wait for a pass. A pod can hold one up, by keeping the
	// kernel busy with nftables changes of its own.
	slowPass = time.Second
)

// pacing spaces the work on one namespace.
type pacing struct {
	// due is the keeper that has a pass scheduled, if any.
	due atomic.Pointer[keeper]
	// notBefore is the earliest time of the next pass.
	notBefore atomic.Pointer[time.Time]

	// The lock of sockets guards the rest. last is the keeper that made the last pass.
	last             *keeper
	passes, failures int
	logged           time.Time
}

var errSlowPass = errors.New("the kernel is slow to take the rules; something in the pod may be keeping nftables busy")

// schedule has a namespace looked at as soon as its pace allows.
func (k *keeper) schedule(ns *Namespace) {
	if ns.due.Swap(k) == k {
		return
	}
	var wait time.Duration
	if at := ns.notBefore.Load(); at != nil {
		wait = time.Until(*at)
	}
	time.AfterFunc(wait, func() {
		k.others <- struct{}{}
		ns.due.CompareAndSwap(k, nil)
		k.pass(ns, func() { <-k.others })
	})
}

// pass enters a namespace, or repairs it. It calls done when it has finished, or once
// it has proved too slow to wait for.
func (k *keeper) pass(ns *Namespace, done func()) {
	k.writing.RLock()
	stopWaiting := sync.OnceFunc(func() {
		k.writing.RUnlock()
		done()
	})
	defer stopWaiting()
	defer time.AfterFunc(slowPass, stopWaiting).Stop()
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.fd < 0 || k.ctx.Err() != nil {
		return
	}
	defer time.AfterFunc(maxRetryInterval, func() {
		ns.fault.Store(&errSlowPass)
		k.changed.Notify()
	}).Stop()
	if ns.last != k {
		ns.last, ns.tablesStale = k, true // another process may have written them since
	}
	var repaired bool
	err := inside(ns.fd, func() (err error) {
		repaired, err = k.write(ns)
		return err
	})
	k.cfg.Callers.observe(ns)
	if err == nil {
		err = k.watch(ns)
	}
	k.record(ns, repaired, err)
	// The pass may itself have read the notification of a change that came after its write.
	if err != nil || ns.tablesChanged || ns.tablesStale {
		k.schedule(ns)
	}
}

// watch asks for one event from each of a namespace's notification sockets. The pass
// that the event causes asks again, so a pod that changes often cannot keep us awake.
func (k *keeper) watch(ns *Namespace) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.keeper != k {
		return nil // Run has ended, and may have closed the poller
	}
	const once = unix.EPOLLIN | unix.EPOLLONESHOT
	return errors.Join(watchOn(k.poller.epoll, ns.tableEvents, once, ns.inode), watchOn(k.poller.epoll, ns.routeEvents, once, ns.inode))
}

func (n *Network) serve(l *listener, ns *Namespace, nested bool) error {
	return l.serveOnDemand(func() {
		n.serving.Add(1)
		defer n.serving.Add(-1)
		n.cfg.Serve(l, ns, nested)
	})
}

// write runs inside the namespace.
func (k *keeper) write(ns *Namespace) (repaired bool, _ error) {
	if err := ns.listen(func(l *listener) error { return k.serve(l, ns, false) }); err != nil {
		return false, err
	}
	// The pod itself is served even if its nested containers cannot be.
	nestedErr := k.openNested(ns)
	repaired, err := ns.steer()
	return repaired, errors.Join(err, nestedErr)
}

// record notes how a pass went, and when the next may be.
func (k *keeper) record(ns *Namespace, repaired bool, err error) {
	interval := min(repairInterval<<min(ns.failures, 8), maxRetryInterval)
	if ns.passes++; ns.passes <= setupPasses && err == nil {
		interval = setupInterval
	}
	ns.notBefore.Store(new(time.Now().Add(interval)))
	hadFault := ns.Fault() != nil
	wasEntered := ns.entered.Swap(err == nil)
	ns.fault.Store(&err)
	switch {
	case err != nil:
		ns.failures++
	case !wasEntered:
		ns.failures = 0
		k.cfg.Logger.Debug("entered a namespace", zap.String("namespace", ns.Path()))
	case repaired:
		k.cfg.OnRepair()
		if time.Since(ns.logged) > time.Minute {
			ns.logged = time.Now()
			k.cfg.Logger.Warn("repaired a pod's rules, which something in the pod had changed",
				zap.Stringer("pod", k.cfg.Callers.describe([]*Namespace{ns})[0]))
		}
	}
	if err != nil || hadFault || !wasEntered {
		k.changed.Notify()
	}
}
