package podnet

import (
	"context"
	"errors"
	"net"
	"slices"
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
	// maxRetryInterval is how far the attempts on a namespace that fails back off.
	maxRetryInterval = 10 * time.Second
	// workers is how many namespaces of one queue are written to at once.
	workers = 3
)

// pacing spaces the work on one namespace.
type pacing struct {
	// due is set while a pass is scheduled.
	due atomic.Bool
	// notBefore is the earliest time of the next pass.
	notBefore atomic.Pointer[time.Time]
	failures  int
	logged    time.Time
}

// keeper is one call of Run.
type keeper struct {
	*Network
	ctx    context.Context
	poller *poller
	// The runtime does not wait for us, so new pods have workers of their own.
	newPods, others chan struct{}
	// writing is held for reading during each pass, so that Run can wait for them all.
	writing sync.RWMutex
}

// Run enters every namespace and repairs their rules until ctx ends. It calls
// entered once it has tried those that were there at the start. The listeners stay
// open when it returns, until Close, and it may be called again.
func (n *Network) Run(ctx context.Context, entered func()) error {
	poller, err := newPoller()
	if err != nil {
		return err
	}
	k := &keeper{Network: n, ctx: ctx, poller: poller, newPods: make(chan struct{}, workers), others: make(chan struct{}, workers)}
	var running sync.WaitGroup
	running.Go(func() {
		<-ctx.Done()
		poller.interrupt()
	})
	_, scanErr := k.scan()
	backlog := n.all()
	n.cfg.Callers.start(backlog)
	n.mu.Lock()
	n.keeper = k
	n.mu.Unlock()
	running.Go(func() {
		if k.enterRunning(backlog); ctx.Err() == nil {
			entered()
		}
	})
	k.follow(scanErr)

	n.mu.Lock()
	n.keeper = nil
	n.mu.Unlock()
	running.Wait()
	k.writing.Lock()
	defer k.writing.Unlock()
	poller.close()
	return nil
}

// enterRunning takes the newest first, since a predecessor may not have got to them.
func (k *keeper) enterRunning(backlog []*Namespace) {
	slices.SortFunc(backlog, func(a, b *Namespace) int { return b.created.Compare(a.created) })
	k.markNested(k.cfg.Callers.describe(backlog))

	var passes sync.WaitGroup
	for _, ns := range backlog {
		ns.mu.Lock()
		ns.tablesStale = true // another process may have written them since
		ns.mu.Unlock()
		k.others <- struct{}{}
		passes.Go(func() { k.pass(ns, k.others) })
	}
	passes.Wait()
}

// follow sleeps until something is mounted, unmounted or changed.
func (k *keeper) follow(scanErr error) {
	for logged := ""; k.ctx.Err() == nil; {
		timeout := -1
		if scanErr != nil {
			timeout = int(time.Second.Milliseconds())
			if scanErr.Error() != logged {
				k.cfg.Logger.Error("cannot find every pod's network namespace; trying again", zap.Error(scanErr))
			}
			logged = scanErr.Error()
		}
		keys := k.poller.wait(timeout)
		if scanErr != nil || slices.Contains(keys, mountsKey) {
			var added []*Namespace
			added, scanErr = k.scan()
			for _, ns := range added {
				go func() {
					k.newPods <- struct{}{}
					k.pass(ns, k.newPods)
				}()
			}
		}
		for _, key := range keys {
			k.mu.Lock()
			ns := k.namespaces[key]
			k.mu.Unlock()
			if ns != nil {
				k.schedule(ns)
			}
		}
	}
}

// scan opens the namespaces that are new, and lets go of those whose mount has gone.
func (k *keeper) scan() (added []*Namespace, _ error) {
	mounts, err := findMounts(k.cfg.Dirs)
	complete, mounted := err == nil, make(map[uint64]bool, len(mounts))
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, m := range mounts {
		if mounted[m.inode] = true; k.namespaces[m.inode] != nil {
			continue
		}
		fd, openErr := m.open()
		if openErr == nil {
			ns := &Namespace{mount: m, id: m.id(), callers: k.cfg.Callers, sockets: sockets{fd: fd}}
			k.namespaces[m.inode], added = ns, append(added, ns)
		} else if !errors.Is(openErr, errUnmounted) {
			err = openErr
		}
	}
	for inode, ns := range k.namespaces {
		if complete && !mounted[inode] {
			delete(k.namespaces, inode)
			go k.leave(ns)
		}
	}
	return added, err
}

func (k *keeper) leave(ns *Namespace) {
	ns.close()
	k.cfg.Disconnect(ns)
	k.cfg.Callers.forget(ns)
	k.changed.Notify()
}

// schedule has a namespace looked at as soon as its pace allows.
func (k *keeper) schedule(ns *Namespace) {
	if !ns.due.CompareAndSwap(false, true) {
		return
	}
	var wait time.Duration
	if at := ns.notBefore.Load(); at != nil {
		wait = time.Until(*at)
	}
	time.AfterFunc(wait, func() {
		k.others <- struct{}{}
		ns.due.Store(false)
		k.pass(ns, k.others)
	})
}

// pass enters a namespace, or repairs it. The caller has taken a place among the workers.
func (k *keeper) pass(ns *Namespace, worker <-chan struct{}) {
	defer func() { <-worker }()
	k.writing.RLock()
	defer k.writing.RUnlock()
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.fd < 0 || k.ctx.Err() != nil {
		return
	}
	var repaired bool
	err := inside(ns.fd, func() (err error) {
		repaired, err = k.write(ns)
		return err
	})
	k.cfg.Callers.observe(ns)
	if err == nil {
		// Each socket tells once, and then stays silent until the pass that it has caused.
		const once = unix.EPOLLIN | unix.EPOLLONESHOT
		err = errors.Join(k.poller.watch(ns.tableEvents, once, ns.inode), k.poller.watch(ns.routeEvents, once, ns.inode))
	}
	k.record(ns, repaired, err)
	// The pass may itself have read the notification of a change that came after its write.
	if err != nil || ns.tablesChanged || ns.tablesStale {
		k.schedule(ns)
	}
}

// write runs inside the namespace.
func (k *keeper) write(ns *Namespace) (repaired bool, _ error) {
	serve := func(l net.Listener) { k.serving.Go(func() { k.cfg.Serve(l, ns) }) }
	if err := ns.listen(serve); err != nil {
		return false, err
	}
	// The pod itself is served even if its nested containers cannot be.
	nestedErr := k.openNested(ns, serve)
	repaired, err := ns.steer()
	return repaired, errors.Join(err, nestedErr)
}

// record notes how a pass went, and when the next may be.
func (k *keeper) record(ns *Namespace, repaired bool, err error) {
	ns.notBefore.Store(new(time.Now().Add(min(repairInterval<<min(ns.failures, 8), maxRetryInterval))))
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
	if err != nil || !wasEntered {
		k.changed.Notify()
	}
}

// Close lets go of every namespace, once the connections that have already reached a
// listener are accepted. Those stay open. Call it only when Run has returned.
func (n *Network) Close() {
	deadline, all := time.Now().Add(time.Second), n.all()
	n.mu.Lock()
	clear(n.namespaces)
	n.mu.Unlock()
	for _, ns := range all {
		ns.awaitAccepted(deadline)
		ns.close()
	}
	n.serving.Wait()
}

// Survey describes the namespaces that this process could enter, and changes nothing.
// Its error is why some others could not be.
func (n *Network) Survey() ([]Resident, error) {
	mounts, err := findMounts(n.cfg.Dirs)
	var open []*Namespace
	for _, m := range mounts {
		if visitErr := m.visit(func() error { return nil }); visitErr == nil {
			open = append(open, &Namespace{mount: m, id: m.id()})
		} else if !errors.Is(visitErr, errUnmounted) {
			err = visitErr
		}
	}
	return n.cfg.Callers.describe(open), err
}
