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

// watchTimeout is how long a calling pod may stay unknown. After that, the watch of the API server
// is assumed to be stuck, and is reopened.
const watchTimeout = 400 * time.Millisecond

var errPodUnknown = errors.New("the API server has not reported the pod in its CNI record as running on this node")

// Kubernetes finds the pod in a namespace. The runtime's CNI record names the pod,
// and the API server says what that pod is.
type Kubernetes struct {
	pods    *kube.Store
	records cniCache
}

// NewKubernetes takes the folder that holds the runtime's results directory.
func NewKubernetes(store *kube.Store, cniCacheDir string) *Kubernetes {
	return &Kubernetes{pods: store, records: cniCache{dir: filepath.Join(cniCacheDir, "results")}}
}

// CacheErr returns the error of listing the CNI cache, if there is one.
func (k *Kubernetes) CacheErr() error {
	_, err := k.records.find(time.Now().Add(-listInterval))
	return err
}

// recordOf finds the record of the pod in a namespace, and never changes that answer.
// Call it only after a request has come from the namespace. The runtime writes all of
// a pod's records before it starts a container, so a later listing misses none of them.
func (k *Kubernetes) recordOf(ns *Namespace) (*record, error) {
	if r := ns.record.Load(); r != nil {
		return r, nil
	}
	now := time.Now()
	ns.firstRequest.CompareAndSwap(nil, &now)
	since := now.Add(-listInterval)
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

// podError is why there is no decision for a pod that a record names.
type podError struct {
	error
	namespace string
}

func (e podError) Unwrap() error { return e.error }

// Tenant implements broker.UnknownPod.
func (e podError) Tenant() string { return e.namespace }

func (k *Kubernetes) podOf(r *record) (policy.Caller, error) {
	entry, ok := k.pods.Find(r.pod.namespace, r.pod.name, r.pod.uid)
	switch {
	case !ok:
		return policy.Caller{}, podError{errPodUnknown, r.pod.namespace}
	case entry.Pod == nil:
		return policy.Caller{}, podError{entry.Missing, r.pod.namespace}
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

// identify returns the pod in a namespace. For a known pod, it makes no system call and no
// allocation.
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
	ctx, cancel := context.WithTimeout(ctx, identifyTimeout)
	defer cancel()
	for start := time.Now(); ; {
		next := k.pods.Next()
		caller, err := k.find(ns)
		if err == nil || ctx.Err() != nil {
			return caller, err
		}
		if errors.Is(err, errPodUnknown) && time.Since(start) > watchTimeout {
			k.pods.Reopen()
		}
		select {
		case <-ctx.Done():
		case <-next:
		case <-time.After(listInterval):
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
	var unmatched []mount
	records := make([]*record, len(all))
	for i, ns := range all {
		if records[i] = ns.record.Load(); records[i] == nil {
			unmatched = append(unmatched, ns.mount)
		}
	}
	found, cacheErr := k.records.find(time.Now(), unmatched...)
	residents := make([]Resident, len(all))
	for i, ns := range all {
		r, err := records[i], cacheErr
		if r == nil && cacheErr == nil {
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

// These methods do nothing, because the runtime's records say all that is needed about a namespace.

func (*Kubernetes) start([]*Namespace) {}
func (*Kubernetes) observe(*Namespace) {}
func (*Kubernetes) remove(*Namespace)  {}
