package podnet

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

const (
	// repairInterval is the shortest time between two repairs of one namespace, so that a pod that
	// keeps flushing its rules costs next to nothing.
	repairInterval = 400 * time.Millisecond
	// A namespace's first reconciles come sooner, since the runtime is still setting it up.
	setupReconciles, setupInterval = 8, 25 * time.Millisecond
	// maxRetryInterval is the longest delay before a failed reconcile is tried again.
	maxRetryInterval = 10 * time.Second
	// reconcileTimeout is how long a reconcile may keep its worker. A pod can stall
	// its own reconcile, by keeping the kernel busy with nftables changes.
	reconcileTimeout = time.Second
)

// schedule says when a namespace is next reconciled.
type schedule struct {
	// due is the runner that has a reconcile queued, if any.
	due atomic.Pointer[runner]
	// notBefore is the earliest time of the next reconcile.
	notBefore atomic.Pointer[time.Time]

	// The lock in sockets protects the fields below. last is the runner of the last reconcile.
	last                 *runner
	reconciles, failures int
	logged               time.Time
}

var errSlowKernel = errors.New("the kernel is slow to take the rules; something in the pod may be keeping nftables busy")

// enqueue has a namespace reconciled as soon as its schedule allows.
func (r *runner) enqueue(ns *Namespace) {
	if ns.due.Swap(r) == r {
		return
	}
	var wait time.Duration
	if at := ns.notBefore.Load(); at != nil {
		wait = time.Until(*at)
	}
	time.AfterFunc(wait, func() {
		r.others <- struct{}{}
		ns.due.CompareAndSwap(r, nil)
		r.reconcile(ns, func() { <-r.others })
	})
}

// reconcile gives a namespace whichever listeners and rules it lacks. So it both enters a new
// namespace and repairs a namespace that was entered before. It calls done when it has finished, or
// after reconcileTimeout.
func (r *runner) reconcile(ns *Namespace, done func()) {
	r.writing.RLock()
	stopWaiting := sync.OnceFunc(func() {
		r.writing.RUnlock()
		done()
	})
	defer stopWaiting()
	defer time.AfterFunc(reconcileTimeout, stopWaiting).Stop()
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.fd < 0 || r.ctx.Err() != nil {
		return
	}
	defer time.AfterFunc(maxRetryInterval, func() {
		ns.err.Store(&errSlowKernel)
		r.changed.Notify()
	}).Stop()
	if ns.last != r {
		ns.last, ns.tablesStale = r, true // another process may have written the tables since
	}
	var repaired bool
	err := inside(ns.fd, func() (err error) {
		repaired, err = r.write(ns)
		return err
	})
	r.cfg.Callers.observe(ns)
	if err == nil {
		err = r.watchChanges(ns)
	}
	r.recordResult(ns, repaired, err)
	// If the tables changed just after they were written, this call has already consumed the
	// notification. So it must queue the next reconcile itself.
	if err != nil || ns.tablesChanged || ns.tablesStale {
		r.enqueue(ns)
	}
}

// watchChanges asks for one event from each of a namespace's notification sockets. Only the
// next reconcile asks again, so a pod that changes often cannot keep the proxy awake.
func (r *runner) watchChanges(ns *Namespace) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.runner != r {
		return nil // Run has ended, and may have closed the poller
	}
	const once = unix.EPOLLIN | unix.EPOLLONESHOT
	return errors.Join(epollArm(r.poller.epoll, ns.tableEvents, once, ns.inode), epollArm(r.poller.epoll, ns.routeEvents, once, ns.inode))
}

func (n *Network) serve(l *listener, ns *Namespace, nested bool) error {
	return l.serveOnDemand(func() {
		n.serving.Add(1)
		defer n.serving.Add(-1)
		n.cfg.Serve(l, ns, nested)
	})
}

// write opens the listeners, and then writes the rules that lead to them. It runs inside the namespace.
func (r *runner) write(ns *Namespace) (repaired bool, _ error) {
	if err := ns.listen(func(l *listener) error { return r.serve(l, ns, false) }); err != nil {
		return false, err
	}
	// The pod itself is served even if its nested containers cannot be.
	nestedErr := r.openNested(ns)
	repaired, err := ns.steer()
	return repaired, errors.Join(err, nestedErr)
}

// recordResult notes how a reconcile went, and sets the earliest time of the next reconcile.
func (r *runner) recordResult(ns *Namespace, repaired bool, err error) {
	interval := repairInterval
	if ns.reconciles++; err != nil {
		ns.failures++
		interval = lifecycle.Backoff{First: repairInterval, Max: maxRetryInterval}.Delay(ns.failures)
	} else if ns.reconciles <= setupReconciles {
		interval = setupInterval
	}
	ns.notBefore.Store(new(time.Now().Add(interval)))
	hadFailed := ns.Err() != nil
	wasEntered := ns.entered.Swap(err == nil)
	ns.err.Store(&err)
	switch {
	case err != nil: // the daemon reports it, with the name of the pod
	case !wasEntered:
		ns.failures = 0
		r.cfg.Logger.Debug("entered a namespace", zap.String("namespace", ns.Path()))
	case repaired:
		r.cfg.OnRepair()
		if time.Since(ns.logged) > time.Minute {
			ns.logged = time.Now()
			r.cfg.Logger.Warn("repaired a pod's rules, which something in the pod had changed",
				zap.Stringer("pod", r.cfg.Callers.describe([]*Namespace{ns})[0]))
		}
	}
	if err != nil || hadFailed || !wasEntered {
		r.changed.Notify()
	}
}
