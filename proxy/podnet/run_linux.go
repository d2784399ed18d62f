package podnet

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
)

// workers is how many namespaces of one queue are written to at once.
const workers = 3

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
		k.others <- struct{}{}
		passes.Add(1)
		go k.pass(ns, func() {
			<-k.others
			passes.Done()
		})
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
		keys := waitFor(k.poller.epoll, timeout)
		if scanErr != nil || slices.Contains(keys, mountsKey) {
			var added []*Namespace
			k.begin()
			added, scanErr = k.scan()
			for _, ns := range added {
				k.begin()
				go func() {
					k.newPods <- struct{}{}
					k.pass(ns, func() {
						<-k.newPods
						k.end()
					})
				}()
			}
			k.end()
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
	mounted := make(map[uint64]bool, len(mounts))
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
		if !mounted[inode] && ns.hasGone() {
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

// Close lets go of every namespace, once the connections that have already reached a
// listener are accepted. Those stay open. Call it only when Run has returned.
func (n *Network) Close() {
	deadline := time.Now().Add(time.Second)
	waitWhile := func(busy func() bool) {
		for time.Now().Before(deadline) && busy() {
			time.Sleep(time.Millisecond)
		}
	}
	for _, ns := range n.all() {
		if !ns.mu.TryLock() {
			go ns.close() // a slow pass must not hold up the others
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
