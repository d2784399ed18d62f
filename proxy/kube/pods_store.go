package kube

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// reopenInterval bounds what unknown callers can cost the API server.
const reopenInterval = 10 * time.Second

// StoreConfig holds a Store's settings.
type StoreConfig struct {
	Client *Client
	// AzureBindings turns on the watches of aad-pod-identity's objects.
	AzureBindings bool
	// KeepAnnotation and KeepVariable pick what a decision may depend on.
	KeepAnnotation, KeepVariable func(name string) bool
	Logger                       *zap.Logger
}

// Store follows the pods of one node, and what they depend on.
type Store struct {
	// Tried is reached once the pods have been listed, and all that they need has
	// been listed or has failed. Synced is reached once nothing is left to list.
	Tried, Synced *lifecycle.Milestone

	cfg     StoreConfig
	changed lifecycle.Broadcast
	// follow starts the watch of a new need, and returns what stops it.
	follow func(*need) (stop func())
	// reopen asks the pod watch to reconnect, as often as reopenLimit allows.
	reopen      chan struct{}
	reopenLimit *rate.Limiter

	mu       sync.RWMutex
	podWatch watchState
	pods     map[podName]*entry
	needs    map[needKey]*need
}

// NewStore validates the settings. It calls nothing over the network.
func NewStore(cfg StoreConfig) (*Store, error) {
	if cfg.Client.NodeName() == "" {
		return nil, errors.New("--callers kubernetes needs the node's name; set --node-name, in a pod from the field spec.nodeName")
	}
	return &Store{
		Tried: lifecycle.NewMilestone(), Synced: lifecycle.NewMilestone(), cfg: cfg,
		reopen: make(chan struct{}), reopenLimit: rate.NewLimiter(rate.Every(reopenInterval), 1),
		pods: map[podName]*entry{}, needs: map[needKey]*need{},
	}, nil
}

// Run keeps the watches open until ctx ends. It can be called only once.
func (s *Store) Run(ctx context.Context) error {
	var group sync.WaitGroup
	defer group.Wait()
	s.follow = func(n *need) func() {
		ctx, stop := context.WithCancel(ctx)
		group.Go(func() { s.watchNeed(ctx, n) })
		return stop
	}
	watch := Watch[podObject]{
		Path: "/api/v1/pods", Field: "spec.nodeName", Value: s.cfg.Client.NodeName(), Reopen: s.reopen,
		Trim: s.cfg.trim, Replace: s.replacePods, Update: s.updatePod, Delete: s.deletePod,
		Report: func(err error) { s.report(&s.podWatch, err) },
	}
	watch.Run(ctx, s.cfg.Client)
	return nil
}

// Reopen is for a pod that runs although the watch never mentioned it: the watch
// may be stuck, or waiting out a backoff after the server has returned.
func (s *Store) Reopen() {
	if s.reopenLimit.Allow() {
		select {
		case s.reopen <- struct{}{}:
		default:
		}
	}
}

// Next is closed at the next change of any pod.
func (s *Store) Next() <-chan struct{} { return s.changed.Next() }

// Find returns a pod that has a network of its own, by the UID under which the
// container runtime knows it.
func (s *Store) Find(namespace, name, sandboxUID string) (Entry, bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	e := s.pods[podName{namespace, name}]
	if e == nil || e.sandboxUID != sandboxUID || e.pod.HostNetwork {
		return Entry{}, false
	}
	return e.public(), true
}

// Running returns the pods that should have a network namespace: those that run, do
// not use the host's network, and are not terminating.
func (s *Store) Running() (running []*policy.Pod) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, e := range s.pods {
		if e.running && !e.terminating && e.ready != nil && !e.pod.HostNetwork {
			running = append(running, e.ready)
		}
	}
	return running
}

// Pods returns the unfinished pods that lack nothing, by namespace and name.
func (s *Store) Pods() []*policy.Pod {
	s.mu.RLock()
	all := make([]*policy.Pod, 0, len(s.pods))
	for _, e := range s.pods {
		if e.ready != nil {
			all = append(all, e.ready)
		}
	}
	s.mu.RUnlock()
	slices.SortFunc(all, func(a, b *policy.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return all
}
