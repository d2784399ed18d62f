package daemon

import (
	"context"
	"encoding/json"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

// The names of a snapshot's parts are spoken between releases.
const (
	podsPart    = "pods"
	cloudPrefix = "cloud/"
)

const (
	// warmPatience is how long a new process leaves the old one serving, while
	// that one can serve a pod that it cannot.
	warmPatience = 30 * time.Second
	warmPoll     = 20 * time.Millisecond
)

// snapshot is what this process hands to its successor.
func (d *Daemon) snapshot() upgrade.Snapshot {
	parts := upgrade.Snapshot{}
	for cloud, credentials := range d.broker.Snapshot() {
		parts[cloudPrefix+string(cloud)] = credentials
	}
	if d.pods != nil {
		parts[podsPart], _ = json.Marshal(d.pods.store.Snapshot()) // strings only
	}
	return parts
}

// inherit gives the broker the active process's credentials. It returns the
// namespaces and service accounts that that process remembers.
func (d *Daemon) inherit(ctx context.Context) (remembered []kube.Remembered, err error) {
	parts, err := upgrade.FetchSnapshot(ctx, d.cfg.StateDir)
	if err != nil {
		return nil, err
	}
	clouds := map[providers.CloudName][]byte{}
	for name, part := range parts {
		if cloud, ok := strings.CutPrefix(name, cloudPrefix); ok {
			clouds[providers.CloudName(cloud)] = part
		}
	}
	d.broker.Restore(clouds)
	if part, ok := parts[podsPart]; ok {
		err = json.Unmarshal(part, &remembered)
	}
	return remembered, err
}

// beginSuccession comes before anything is fetched, so that nothing is fetched twice.
func (d *Daemon) beginSuccession(ctx context.Context) {
	var err error
	if d.remembered, err = d.inherit(ctx); err != nil {
		d.log.Warn("got no snapshot from the running proxy; fetching credentials anew", zap.Error(err))
	}
	d.inherited = err == nil
}

// finishSuccession returns when taking over would cost no pod anything, or
// warmPatience has passed. The old process has what is missing, should the cloud be down.
func (d *Daemon) finishSuccession(ctx context.Context) {
	if d.pods != nil {
		for end := time.Now().Add(warmPatience); !d.broker.Prefetched() && time.Now().Before(end); {
			if !lifecycle.Sleep(ctx, warmPoll) {
				return
			}
		}
	}
	// The old process has gone on serving, and may have learnt more. If it has
	// gone, the first snapshot stands.
	if d.inherited && !d.serving.Reached() {
		if remembered, err := d.inherit(ctx); err == nil && d.pods != nil {
			d.pods.store.Restore(remembered)
		}
	}
	// If the old process has gone meanwhile, this one already holds the lock and keeps the fence.
	if d.fence != nil && d.writing.TryLock() {
		defer d.writing.Unlock()
		d.fence.Prepare()
	}
}
