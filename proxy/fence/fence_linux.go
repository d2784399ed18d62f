package fence

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// pace is the least time between two passes, so that a fight over the fence
	// cannot take a whole core.
	pace = 25 * time.Millisecond
	// Retries back off far, since a node that refuses a mechanism may audit each attempt.
	firstRetry, lastRetry = 250 * time.Millisecond, time.Minute
)

// Fence installs the mechanisms, and keeps them in place. Only Status may be
// called while another method is running.
type Fence struct {
	cfg        Config
	guard      *guard
	mechanisms []*mechanism
}

// A mechanism is one of the two ways to close the node.
type mechanism struct {
	name, title string
	// sync brings the kernel to the desired state, and returns the faults that it mended.
	// With notified false, the kernel has reported no change since the last call.
	sync    func(notified bool) (faults []string, err error)
	changes notifications
	// poll, unless it is zero, is how often to look for changes that the kernel does not report.
	poll time.Duration
	// owned is whether this process wrote what the kernel holds. Only then is a difference a repair.
	owned bool
	// err is the outcome of the latest sync.
	err atomic.Pointer[error]
}

// New touches nothing.
func New(cfg Config) *Fence {
	cfg.Logger = cmp.Or(cfg.Logger, zap.NewNop())
	f := &Fence{cfg: cfg, guard: &guard{log: cfg.Logger}}
	if cfg.Table {
		f.mechanisms = append(f.mechanisms, &mechanism{name: PartTable, title: "the interception rules", sync: new(tables).sync, changes: tableChanges()})
	}
	if cfg.UplinkGuard {
		f.mechanisms = append(f.mechanisms, &mechanism{name: PartGuard, title: "the uplink guard", sync: f.guard.sync, changes: uplinkChanges(), poll: guardPoll})
	}
	for _, m := range f.mechanisms {
		m.err.Store(new(errors.New("not installed yet: " + m.title)))
	}
	return f
}

// Prepare attaches the uplink guard behind that of the running proxy, which may
// remove its own as it hands over. A successor calls it just before it asks to take over.
func (f *Fence) Prepare() {
	if !f.cfg.UplinkGuard {
		return
	}
	if err := f.guard.standBehind(); err != nil {
		f.cfg.Logger.Debug("cannot attach the uplink guard before taking over", zap.Error(err)) // Install tries again, and warns
	}
}

// Install closes the node, and fails only if neither mechanism does. It replaces
// what an earlier process installed without a moment in which the node is open,
// and removes an uplink guard that is not wanted.
func (f *Fence) Install() error {
	f.disown()
	var failures []error
	for _, m := range f.mechanisms {
		if err := f.pass(m, true); err != nil {
			failures = append(failures, err)
			f.cfg.Logger.Warn("a guard is missing", zap.String("guard", m.name), zap.String("reason", err.Error()))
		}
	}
	if len(failures) > 0 && len(failures) == len(f.mechanisms) {
		return errors.Join(failures...)
	}
	if !f.cfg.UplinkGuard {
		if err := detachGuards(0); err != nil {
			f.cfg.Logger.Error("cannot remove an earlier proxy's uplink guard", zap.Error(err))
		}
	}
	if len(f.mechanisms) > 0 {
		if err := removeLeftovers(); err != nil {
			f.cfg.Logger.Warn("cannot remove what an earlier release left on the node", zap.Error(err))
		}
	}
	return nil
}

// disown stops counting differences as repairs, because another process may write the fence next.
func (f *Fence) disown() {
	f.guard.attached = nil
	for _, m := range f.mechanisms {
		m.owned = false
	}
}

// Run undoes others' changes, and tries again what could not be installed, until
// ctx ends. The fence stays when Run returns, and Run may then be called again.
func (f *Fence) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, m := range f.mechanisms {
		running.Go(func() { f.keep(ctx, m) })
	}
	<-ctx.Done()
	running.Wait()
	f.disown()
}

func (f *Fence) keep(ctx context.Context, m *mechanism) {
	changed := make(chan struct{}, 1)
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { m.changes.watch(ctx, changed, f.cfg.Logger) })

	var due <-chan time.Time
	for retry, failure := firstRetry, ""; ; time.Sleep(pace) {
		notified := failure != ""
		select {
		case <-ctx.Done():
		case <-changed:
			notified = true
		case <-due:
		}
		if ctx.Err() != nil {
			return
		}
		err := f.pass(m, notified)
		if due = nil; m.poll > 0 {
			due = time.After(m.poll)
		}
		switch {
		case err == nil:
			retry, failure = firstRetry, ""
			continue
		case errors.Is(err, errNoGuard), errors.Is(err, errCutsOffNode):
			due = nil
			continue
		case err.Error() != failure:
			failure = err.Error()
			f.cfg.Logger.Error("cannot keep "+m.title+" in place; trying again", zap.Error(err))
		}
		if due == nil {
			due, retry = time.After(retry), min(2*retry, lastRetry)
		}
	}
}

// pass syncs a mechanism once, and records how that went.
func (f *Fence) pass(m *mechanism, notified bool) error {
	defer f.cfg.Health.Begin("repairing " + m.title)()
	faults, err := m.sync(notified)
	if before := *m.err.Swap(&err); errors.Is(err, errCutsOffNode) && !errors.Is(before, errCutsOffNode) {
		f.cfg.Logger.Error("cannot keep "+m.title+" in place", zap.Error(err))
	}
	if m.owned && len(faults) > 0 {
		f.cfg.Logger.Warn("repaired "+m.title+", which something else had changed", zap.Strings("found", faults))
		if f.cfg.OnRepair != nil {
			f.cfg.OnRepair()
		}
	}
	m.owned = m.owned || err == nil
	return err
}

// Status returns the outcome of the latest look at the kernel. It does not block.
// The fence is intact while either mechanism is, and the other is then named as missing.
func (f *Fence) Status() report.InterceptStatus {
	status := report.InterceptStatus{Enabled: len(f.mechanisms) > 0, Uplink: f.guard.report()}
	var faults []string
	cutsOffNode := false
	for _, m := range f.mechanisms {
		if err := *m.err.Load(); err != nil {
			status.MissingParts = append(status.MissingParts, report.MissingPart{Name: m.name, Reason: err.Error()})
			faults = append(faults, err.Error())
			cutsOffNode = cutsOffNode || errors.Is(err, errCutsOffNode)
		}
	}
	// If the guard had to be taken off, someone has to decide that this node can do without it.
	if status.Intact = len(faults) < len(f.mechanisms) && !cutsOffNode; !status.Intact {
		status.Fault = strings.Join(faults, "; ")
	}
	return status
}

// Inspect reads the fence back from the kernel. It changes nothing.
func Inspect() (*Report, error) {
	r, err := inspectTables()
	if err != nil {
		return nil, err
	}
	r.Uplink, err = inspectGuard()
	return r, err
}

// Remove takes the fence off the node, with whatever an earlier release left
// there. It is no error if there is none. A running Fence would put it back.
func Remove() error {
	return errors.Join(detachGuards(0), deleteTables(), removeLeftovers())
}
