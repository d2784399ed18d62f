package podnet

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
)

// workers is how many new pods are reconciled at once. The same number of other namespaces can be
// reconciled beside them.
const workers = 3

// runner holds the state of one call of Run.
type runner struct {
	*Network
	ctx    context.Context
	poller *poller
	// newPods and others are semaphores. The container runtime does not wait for the proxy,
	// so a new pod must never queue behind the repair of another pod.
	newPods, others chan struct{}
	// writing is held for reading during each reconcile, so that Run can wait for them all.
	writing sync.RWMutex
}

// Run enters every namespace and repairs their rules until ctx ends. It calls entered
// once it has tried every namespace that was there at the start. When Run returns, the
// listeners stay open until Close is called. Run may be called again.
func (n *Network) Run(ctx context.Context, entered func()) error {
	poller, err := newPoller()
	if err != nil {
		return err
	}
	r := &runner{Network: n, ctx: ctx, poller: poller, newPods: make(chan struct{}, workers), others: make(chan struct{}, workers)}
	var running sync.WaitGroup
	running.Go(func() {
		<-ctx.Done()
		poller.interrupt()
	})
	_, scanErr := r.scan()
	backlog := n.all()
	n.cfg.Callers.start(backlog)
	n.mu.Lock()
	n.runner = r
	n.mu.Unlock()
	running.Go(func() {
		if r.enterRunning(backlog); ctx.Err() == nil {
			entered()
		}
	})
	r.watchMounts(scanErr)

	n.mu.Lock()
	n.runner = nil
	n.mu.Unlock()
	running.Wait()
	r.writing.Lock()
	defer r.writing.Unlock()
	poller.close()
	return nil
}

// enterRunning enters the pods that were running at the start. It takes the newest pods first,
// since the old process may not have entered them.
func (r *runner) enterRunning(backlog []*Namespace) {
	slices.SortFunc(backlog, func(a, b *Namespace) int { return b.created.Compare(a.created) })
	r.markNested(r.cfg.Callers.describe(backlog))

	var pending sync.WaitGroup
	for _, ns := range backlog {
		r.others <- struct{}{}
		pending.Add(1)
		go r.reconcile(ns, func() {
			<-r.others
			pending.Done()
		})
	}
	pending.Wait()
}

// watchMounts enters each new namespace as soon as it is mounted, and queues a repair for
// each namespace in which something has changed. It sleeps between those events.
func (r *runner) watchMounts(scanErr error) {
	for logged := ""; r.ctx.Err() == nil; {
		timeout := -1
		if scanErr != nil {
			timeout = int(time.Second.Milliseconds())
			if scanErr.Error() != logged {
				r.cfg.Logger.Error("cannot find every pod's network namespace; trying again", zap.Error(scanErr))
			}
			logged = scanErr.Error()
		}
		keys := epollWait(r.poller.epoll, timeout)
		if scanErr != nil || slices.Contains(keys, mountsKey) {
			scanErr = r.enterNew()
		}
		for _, key := range keys {
			r.mu.Lock()
			ns := r.namespaces[key]
			r.mu.Unlock()
			if ns != nil {
				r.enqueue(ns)
			}
		}
	}
}

// enterNew starts to enter the namespaces that were just mounted. Requests yield until that is done.
func (r *runner) enterNew() error {
	r.begin()
	defer r.end()
	added, err := r.scan()
	for _, ns := range added {
		r.begin()
		go func() {
			r.newPods <- struct{}{}
			r.reconcile(ns, func() {
				<-r.newPods
				r.end()
			})
		}()
	}
	return err
}

// scan opens the namespaces that are new, and closes the namespaces whose mount has gone.
func (r *runner) scan() (added []*Namespace, _ error) {
	mounts, err := findMounts(r.cfg.Dirs)
	mounted := make(map[uint64]bool, len(mounts))
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range mounts {
		if mounted[m.inode] = true; r.namespaces[m.inode] != nil {
			continue
		}
		fd, openErr := m.open()
		if openErr == nil {
			ns := &Namespace{mount: m, id: m.id(), callers: r.cfg.Callers, sockets: sockets{fd: fd}}
			r.namespaces[m.inode], added = ns, append(added, ns)
		} else if !errors.Is(openErr, errUnmounted) {
			err = openErr
		}
	}
	for inode, ns := range r.namespaces {
		if !mounted[inode] && ns.hasGone() {
			delete(r.namespaces, inode)
			go r.leave(ns)
		}
	}
	return added, err
}

func (r *runner) leave(ns *Namespace) {
	ns.close()
	r.cfg.Disconnect(ns)
	r.cfg.Callers.remove(ns)
	r.changed.Notify()
}

// Close closes the proxy's listeners in every namespace. It first lets them accept the
// connections that are queued, and it closes no connection. Call it only after Run has returned.
func (n *Network) Close() {
	deadline := time.Now().Add(time.Second)
	waitWhile := func(busy func() bool) {
		for time.Now().Before(deadline) && busy() {
			time.Sleep(time.Millisecond)
		}
	}
	for _, ns := range n.all() {
		if !ns.mu.TryLock() {
			go ns.close() // a slow reconcile must not hold up the other namespaces
			continue
		}
		listeners := ns.allListeners()
		ns.mu.Unlock()
		waitWhile(func() bool { return slices.ContainsFunc(listeners, (*listener).hasQueue) })
		ns.close()
	}
	waitWhile(func() bool { return n.serving.Load() > 0 })
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.namespaces)
}

// Survey describes the namespaces that this process could enter, and changes nothing.
// If any namespace cannot be entered, the error says why.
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
