package kube

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

// resource is a kind of object that pods depend on, as the API's paths spell it.
type resource string

const (
	namespaces      resource = "namespaces"
	serviceAccounts resource = "serviceaccounts"
	azureBindings   resource = "azureidentitybindings"
	azureIdentities resource = "azureidentities"
)

// dependencyKey names a namespace, a service account, or all of a namespace's
// objects of one aad-pod-identity kind.
type dependencyKey struct {
	resource        resource
	namespace, name string
}

func (k dependencyKey) String() string {
	switch k.resource {
	case namespaces:
		return "namespace " + k.namespace
	case serviceAccounts:
		return fmt.Sprintf("service account %s/%s", k.namespace, k.name)
	}
	return fmt.Sprintf("list of %s in %s", k.resource, k.namespace)
}

// dependency is an object, other than the pod itself, on which a pod's identity depends. It is
// watched for as long as a pod of this node uses it. The store's lock protects it.
type dependency struct {
	key   dependencyKey
	users int
	stop  func()
	watchState

	// exists is whether the object exists now, and existed is whether it ever did.
	exists, existed bool
	// metadata outlives the object. Pods share its maps, so they are replaced and never edited.
	metadata
	azure map[objectName]AzureSpec
}

// missing returns the reason why no decision can be made yet for a pod that has this dependency, or
// nil. A missing object never counts as an object without annotations, since that could give the
// pod a fallback identity. But deleting a namespace or a Helm release removes service accounts
// before their pods end, so a terminating pod keeps the annotations that it had.
func (d *dependency) missing(terminating bool) error {
	switch {
	case !d.listed:
		return fmt.Errorf("its pod's %s is not loaded yet", d.key)
	case d.tooLarge:
		return errTooLarge("pod's " + d.key.String())
	case !d.exists && (!terminating || !d.existed):
		return fmt.Errorf("its pod's %s does not exist", d.key)
	}
	return nil
}

func (s *Store) addDependencies(ctx context.Context, p *storedPod) {
	namespace := p.own.Namespace
	keys := []dependencyKey{{namespaces, namespace, ""}}
	if p.own.ServiceAccount != "" {
		keys = append(keys, dependencyKey{serviceAccounts, namespace, p.own.ServiceAccount})
	}
	if s.withAzureBindings && p.own.Labels[bindingLabel] != "" {
		keys = append(keys, dependencyKey{azureBindings, namespace, ""}, dependencyKey{azureIdentities, namespace, ""})
	}
	for _, key := range keys {
		d := s.dependencies[key]
		if d == nil {
			ctx, stop := context.WithCancel(ctx)
			d = &dependency{key: key, stop: stop}
			s.dependencies[key] = d
			s.watches.Go(func() { s.watchDependency(ctx, d) })
		}
		d.users++
		p.dependencies = append(p.dependencies, d)
	}
}

func (s *Store) dropDependencies(p *storedPod) {
	for _, d := range p.dependencies {
		if d.users--; d.users == 0 {
			d.stop()
			delete(s.dependencies, d.key)
		}
	}
}

func (s *Store) watchDependency(ctx context.Context, d *dependency) {
	switch d.key.resource {
	case namespaces:
		s.watchObject(ctx, d, "/api/v1/namespaces", objectName{name: d.key.namespace})
	case serviceAccounts:
		s.watchObject(ctx, d, "/api/v1/namespaces/"+d.key.namespace+"/serviceaccounts", objectName{d.key.namespace, d.key.name})
	default:
		s.watchAzure(ctx, d)
	}
}

func (s *Store) watchObject(ctx context.Context, d *dependency, path string, name objectName) {
	w := watch[Object, metadata]{
		client: s.client, tenant: d.key.namespace, path: path, field: "metadata.name", value: name.name,
		keep: func(object Object) (metadata, bool) {
			if d.key.resource != namespaces {
				object.Metadata.Labels = nil
			}
			return keptMetadata(object.Metadata.Labels, object.Metadata.Annotations), true
		},
		changed: func(objects map[objectName]metadata) {
			s.mu.Lock()
			defer s.mu.Unlock()
			meta, exists := objects[name]
			if exists {
				d.existed, d.metadata = true, meta
			}
			d.listed, d.exists = true, exists
			s.updateUsers(d)
		},
		report: func(err error) { s.report(&d.watchState, err) },
	}
	w.run(ctx)
}

func (s *Store) watchAzure(ctx context.Context, d *dependency) {
	w := watch[azureObject, AzureSpec]{
		client: s.client, path: "/apis/aadpodidentity.k8s.io/v1/namespaces/" + d.key.namespace + "/" + string(d.key.resource),
		tenant: d.key.namespace, optionalCRD: true,
		keep: func(object azureObject) (AzureSpec, bool) { return object.Spec, true },
		changed: func(objects map[objectName]AzureSpec) {
			s.mu.Lock()
			defer s.mu.Unlock()
			d.listed, d.exists, d.azure = true, true, maps.Clone(objects)
			s.updateUsers(d)
		},
		report: func(err error) { s.report(&d.watchState, err) },
	}
	w.run(ctx)
}

// updateUsers passes a change of a dependency on to the pods that use it.
func (s *Store) updateUsers(d *dependency) {
	for _, p := range s.pods {
		if slices.Contains(p.dependencies, d) && p.update() {
			s.changed.Notify()
		}
	}
	s.reachMilestones()
}

// Remembered is a namespace or a service account as it was last seen. It may be deleted
// while its pods are still terminating, and in an upgrade the new process can then learn
// of it only from the old process.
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
	for key, d := range s.dependencies {
		if d.existed && !d.tooLarge {
			all = append(all, Remembered{string(key.resource), key.namespace, key.name, d.labels, d.annotations})
		}
	}
	return all
}

// Restore takes from a snapshot the dependencies that this process has never seen.
// They serve only terminating pods. Call it once Tried is reached.
func (s *Store) Restore(all []Remembered) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range all {
		if d := s.dependencies[dependencyKey{resource(r.Resource), r.Namespace, r.Name}]; d != nil && !d.existed {
			d.existed, d.labels, d.annotations = true, r.Labels, r.Annotations
			s.updateUsers(d)
		}
	}
}
