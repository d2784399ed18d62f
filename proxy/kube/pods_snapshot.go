package kube

// Remembered is a namespace or a service account as it was last seen. Deleting a
// release removes those before its pods have ended, so a process that starts
// then can learn of them only from the one that it succeeds.
type Remembered struct {
	Resource    string            `json:"resource"`
	Namespace   string            `json:"namespace"`
	Name        string            `json:"name,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

// Snapshot returns the namespaces and service accounts of the node's pods.
func (s *Store) Snapshot() (all []Remembered) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for key, n := range s.needs {
		if n.existed {
			all = append(all, Remembered{string(key.resource), key.namespace, key.name, n.labels, n.annotations})
		}
	}
	return all
}

// Restore takes in those that this process needs and has never seen. They serve
// only terminating pods. Call it once Tried is reached.
func (s *Store) Restore(all []Remembered) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range all {
		if n := s.needs[needKey{resource(r.Resource), r.Namespace, r.Name}]; n != nil && !n.existed {
			n.existed, n.labels, n.annotations = true, r.Labels, r.Annotations
		}
	}
	changed := false
	for _, e := range s.pods {
		changed = e.join() || changed
	}
	s.announce(changed)
}
