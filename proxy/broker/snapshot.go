package broker

import (
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Snapshot returns each cloud's cached credentials, for the process that succeeds
// this one. They are secrets, and must never be stored or logged.
func (b *Broker) Snapshot() map[providers.CloudName][]byte {
	if !b.opened.Reached() {
		return nil
	}
	all := map[providers.CloudName][]byte{}
	for _, c := range b.clouds {
		if snapshot := c.Snapshot(); len(snapshot) > 0 {
			all[c.name] = snapshot
		}
	}
	return all
}

// Restore takes in a predecessor's credentials, each cloud's once it has tried to
// describe the node. That grants nothing: a pod is decided before any is read.
func (b *Broker) Restore(all map[providers.CloudName][]byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inherited = all
	b.restore()
}

// restore gives their snapshots to the clouds that are ready. The caller holds the lock.
func (b *Broker) restore() {
	for _, c := range b.clouds {
		if !c.tried.Reached() || len(b.inherited[c.name]) == 0 {
			continue
		}
		count, err := c.Restore(b.inherited[c.name])
		delete(b.inherited, c.name)
		if err != nil {
			b.cfg.Logger.Warn("cannot read all of the old process's credentials; fetching the rest", zap.String("cloud", string(c.name)), zap.Error(err))
		}
		if count > 0 {
			b.cfg.Logger.Info("took over credentials", zap.String("cloud", string(c.name)), zap.Int("count", count))
		}
	}
}
