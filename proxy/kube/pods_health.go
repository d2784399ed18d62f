package kube

import (
	"time"

	"go.uber.org/zap"
)

// Health is how the watches are doing.
type Health struct {
	// Fault is from the watch that has been failing the longest, and Since is when
	// it began to. Known pods stay known meanwhile.
	Fault string
	Since time.Time
	// PodWatchFailing is set while no new pod can become known.
	PodWatchFailing bool
}

// Health reports any fault.
func (s *Store) Health() Health {
	s.mu.RLock()
	defer s.mu.RUnlock()
	failure := s.oldestFailure()
	if failure.err == nil {
		return Health{}
	}
	return Health{Fault: failure.err.Error(), Since: failure.since, PodWatchFailing: s.podWatch.err != nil}
}

// report records how a watch is doing. An outage fails them all, and is logged once.
func (s *Store) report(watch *watchState, err error) {
	s.mu.Lock()
	before := s.oldestFailure()
	if err == nil {
		watch.since = time.Time{}
	} else if watch.err == nil {
		watch.since = time.Now()
	}
	watch.err = err
	after := s.oldestFailure()
	s.announce(false)
	s.mu.Unlock()

	switch {
	case before.err == nil && after.err != nil:
		s.cfg.Logger.Warn("cannot watch the Kubernetes API server; known pods are still served, and new ones are told to retry",
			zap.String("server", s.cfg.Client.Server()), zap.Error(err))
	case before.err != nil && after.err == nil:
		s.cfg.Logger.Info("watching the Kubernetes API server again", zap.Duration("after", time.Since(before.since)))
	}
}

// oldestFailure returns the state of the watch that has been failing the
// longest, which is zero if none is.
func (s *Store) oldestFailure() watchState {
	oldest := s.podWatch
	for _, n := range s.needs {
		if n.err != nil && (oldest.err == nil || n.since.Before(oldest.since)) {
			oldest = n.watchState
		}
	}
	return oldest
}
