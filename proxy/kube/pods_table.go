package kube

import (
	"reflect"
	"slices"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

type podName struct{ namespace, name string }

// entry is an unfinished pod of this node.
type entry struct {
	podObject
	needs []*need
	// ready is the pod joined with all that it needs; if it is nil, lacking says why.
	ready   *policy.Pod
	lacking error
}

func (e *entry) public() Entry {
	return Entry{UID: e.pod.UID, Pod: e.ready, Lacking: e.lacking, Running: e.running}
}

func (s *Store) replacePods(list []podObject) {
	s.mu.Lock()
	defer s.mu.Unlock()
	listed, changed := map[podName]bool{}, false
	for _, object := range list {
		listed[object.name()] = true
		changed = s.put(object) || changed
	}
	for name, e := range s.pods {
		if !listed[name] {
			s.drop(e)
			changed = true
		}
	}
	s.podWatch.listed = true
	s.announce(changed)
}

func (s *Store) updatePod(object podObject) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.announce(s.put(object))
}

func (s *Store) deletePod(object podObject) {
	object.finished = true
	s.updatePod(object)
}

// put reports whether anything that can be asked of the store changed.
func (s *Store) put(object podObject) bool {
	old := s.pods[object.name()]
	if object.finished {
		if old != nil {
			s.drop(old)
		}
		return old != nil
	}
	e := &entry{podObject: object}
	// The new needs are taken before the old are let go, so no watch restarts.
	for _, key := range s.needsOf(&e.pod) {
		e.needs = append(e.needs, s.acquire(key))
	}
	if old != nil {
		e.ready = old.ready
		s.drop(old)
	}
	s.pods[e.name()] = e
	return e.join() || old == nil || old.running != e.running || old.terminating != e.terminating
}

func (s *Store) drop(e *entry) {
	delete(s.pods, e.name())
	for _, n := range e.needs {
		if n.users--; n.users == 0 {
			n.stop()
			delete(s.needs, n.key)
		}
	}
}

func (s *Store) needsOf(pod *policy.Pod) []needKey {
	keys := []needKey{{resource: namespaces, namespace: pod.Namespace}}
	if pod.ServiceAccount != "" {
		keys = append(keys, needKey{serviceAccounts, pod.Namespace, pod.ServiceAccount})
	}
	if s.cfg.AzureBindings && pod.Labels[bindingLabel] != "" {
		keys = append(keys,
			needKey{resource: azureBindings, namespace: pod.Namespace},
			needKey{resource: azureIdentities, namespace: pod.Namespace})
	}
	return keys
}

func (s *Store) acquire(key needKey) *need {
	n := s.needs[key]
	if n == nil {
		n = &need{key: key}
		n.stop = s.follow(n)
		s.needs[key] = n
	}
	n.users++
	return n
}

// change edits a need, and passes the effect on to its pods.
func (s *Store) change(n *need, edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
	n.listed = true
	changed := false
	for _, e := range s.pods {
		if slices.Contains(e.needs, n) {
			changed = e.join() || changed
		}
	}
	s.announce(changed)
}

// join makes ready anew, and reports whether it differs. If it does not, the
// pointer stays, and with it the decisions made for the pod.
func (e *entry) join() bool {
	pod, before := e.pod, e.ready
	var bindings, identities map[string]AzureSpec
	for _, n := range e.needs {
		if e.lacking = n.lacking(e.terminating); e.lacking != nil {
			e.ready = nil
			return before != nil
		}
		switch n.key.resource {
		case namespaces:
			pod.NamespaceLabels, pod.NamespaceAnnotations = n.labels, n.annotations
		case serviceAccounts:
			pod.ServiceAccountAnnotations = n.annotations
		case azureBindings:
			bindings = n.azure
		case azureIdentities:
			identities = n.azure
		}
	}
	pod.AzureBindings = selectBindings(pod.Labels[bindingLabel], bindings, identities)
	if reflect.DeepEqual(before, &pod) {
		e.pod.Labels, e.pod.Annotations = before.Labels, before.Annotations // one copy is enough
		return false
	}
	e.ready = &pod
	return true
}

func (s *Store) announce(changed bool) {
	if !s.Synced.Reached() && s.podWatch.listed {
		tried, loaded := true, true
		for _, n := range s.needs {
			tried = tried && (n.listed || n.err != nil)
			loaded = loaded && n.listed
		}
		if loaded {
			s.Synced.Reach()
		}
		if tried {
			s.Tried.Reach()
		}
	}
	if changed {
		s.changed.Notify()
	}
}
