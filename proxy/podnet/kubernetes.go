package podnet

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// overdue is how long a running pod may be unknown before the watch is suspected.
const overdue = 400 * time.Millisecond

var errPodUnknown = errors.New("the API server has not reported the pod in its CNI record as running on this node")

// Kubernetes finds the pod in a namespace. The runtime's CNI record names the pod,
// and the API server says what that pod is.
type Kubernetes struct {
	pods    *kube.Store
	records cache
}

// NewKubernetes takes the folder that holds the runtime's results directory.
func NewKubernetes(store *kube.Store, cniCacheDir string) *Kubernetes {
	return &Kubernetes{pods: store, records: cache{dir: filepath.Join(cniCacheDir, "results")}}
}

// CacheFault says why the CNI cache cannot be listed, if so.
func (k *Kubernetes) CacheFault() error {
	_, err := k.records.find(time.Now().Add(-lookInterval))
	return err
}

// recordOf settles whose a namespace is, for good. That is safe only once a request
// has come from it: the runtime writes all of a pod's records before it starts a
// container, so a listing that is newer than the request misses none.
func (k *Kubernetes) recordOf(ns *Namespace) (*record, error) {
	if r := ns.record.Load(); r != nil {
		return r, nil
	}
	now := time.Now()
	ns.firstRequest.CompareAndSwap(nil, &now)
	since := now.Add(-lookInterval)
	if first := *ns.firstRequest.Load(); first.After(since) {
		since = first
	}
	found, err := k.records.find(since, ns.mount)
	if err != nil {
		return nil, err
	}
	if found[0].err != nil {
		return nil, found[0].err
	}
	ns.record.CompareAndSwap(nil, found[0].record)
	return ns.record.Load(), nil
}

func (k *Kubernetes) podOf(r *record) (policy.Caller, error) {
	entry, ok := k.pods.Find(r.pod.namespace, r.pod.name, r.pod.uid)
	switch {
	case !ok:
		return policy.Caller{}, errPodUnknown
	case entry.Pod == nil:
		return policy.Caller{}, entry.Lacking
	case len(r.addrs) == 0:
		return policy.Caller{Pod: entry.Pod}, nil
	}
	return policy.Caller{Pod: entry.Pod, Addr: r.addrs[0]}, nil
}

func (k *Kubernetes) find(ns *Namespace) (policy.Caller, error) {
	r, err := k.recordOf(ns)
	if err != nil {
		return policy.Caller{}, err
	}
	return k.podOf(r)
}

// identify costs a known pod no system call and no allocation.
func (k *Kubernetes) identify(ctx context.Context, ns *Namespace) (policy.Caller, error) {
	caller, err := k.find(ns)
	if err != nil && ctx.Err() == nil {
		caller, err = k.await(ctx, ns)
	}
	if err != nil && k.pods.Health().PodWatchFailing {
		err = fmt.Errorf("%w; the proxy cannot watch the Kubernetes API server just now", err)
	}
	if err != nil {
		return caller, fmt.Errorf("cannot tell which pod is in this network namespace: %w", err)
	}
	return caller, nil
}

func (k *Kubernetes) await(ctx context.Context, ns *Namespace) (policy.Caller, error) {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	for start := time.Now(); ; {
		next := k.pods.Next()
		caller, err := k.find(ns)
		if err == nil || ctx.Err() != nil {
			return caller, err
		}
		if errors.Is(err, errPodUnknown) && time.Since(start) > overdue {
			k.pods.Reopen()
		}
		select {
		case <-ctx.Done():
		case <-next:
		case <-time.After(lookInterval):
		}
	}
}

func (k *Kubernetes) addrs(ns *Namespace) []netip.Addr {
	if r, err := k.recordOf(ns); err == nil {
		return r.addrs
	}
	return nil
}

func (k *Kubernetes) describe(all []*Namespace) []Resident {
	var unsettled []mount
	records := make([]*record, len(all))
	for i, ns := range all {
		if records[i] = ns.record.Load(); records[i] == nil {
			unsettled = append(unsettled, ns.mount)
		}
	}
	found, fault := k.records.find(time.Now(), unsettled...)
	residents := make([]Resident, len(all))
	for i, ns := range all {
		r, err := records[i], fault
		if r == nil && fault == nil {
			r, err, found = found[0].record, found[0].err, found[1:]
		}
		if r == nil {
			residents[i] = Resident{Namespace: ns, Unknown: err}
			continue
		}
		residents[i] = Resident{Namespace: ns, Addrs: r.addrs, Since: r.written, Record: r.file}
		residents[i].Caller, residents[i].Unknown = k.podOf(r)
	}
	return residents
}

// The runtime's records say everything, so nothing is learnt from a namespace itself.

func (*Kubernetes) start([]*Namespace) {}
func (*Kubernetes) observe(*Namespace) {}
func (*Kubernetes) forget(*Namespace)  {}
