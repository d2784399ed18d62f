package kube

import (
	"context"
	"fmt"
	"time"
)

// resource is a kind of object that pods depend on, as the API's paths spell it.
type resource string

const (
	namespaces      resource = "namespaces"
	serviceAccounts resource = "serviceaccounts"
	azureBindings   resource = "azureidentitybindings"
	azureIdentities resource = "azureidentities"
)

// needKey is a namespace, a service account, or a namespace's objects of one
// aad-pod-identity kind.
type needKey struct {
	resource        resource
	namespace, name string
}

func (k needKey) String() string {
	switch k.resource {
	case namespaces:
		return "namespace " + k.namespace
	case serviceAccounts:
		return fmt.Sprintf("service account %s/%s", k.namespace, k.name)
	}
	return fmt.Sprintf("list of %s in %s", k.resource, k.namespace)
}

// watchState is how one watch is doing.
type watchState struct {
	listed bool
	err    error
	since  time.Time
}

// need is something that is watched for as long as a pod here depends on it.
// The store's lock guards it.
type need struct {
	key   needKey
	users int
	stop  func()
	watchState

	// exists is whether the object does now, and existed whether it ever did.
	exists, existed bool
	// labels and annotations outlive the object, and are replaced rather than changed.
	labels, annotations map[string]string
	azure               map[string]AzureSpec
}

func (n *need) setObject(meta Meta) {
	n.exists, n.existed, n.annotations = true, true, meta.Annotations
	if n.key.resource == namespaces {
		n.labels = meta.Labels
	}
}

// lacking says why a pod cannot be decided on yet, or returns nil. A missing
// object is never taken for one without annotations: that could hand the pod a
// fallback identity. Deleting a namespace or a release takes service accounts
// away first, so terminating pods keep what they had.
func (n *need) lacking(terminating bool) error {
	switch {
	case !n.listed:
		return fmt.Errorf("its pod's %s is not loaded yet", n.key)
	case !n.exists && (!terminating || !n.existed):
		return fmt.Errorf("its pod's %s does not exist", n.key)
	}
	return nil
}

// watchNeed keeps a need up to date until ctx ends.
func (s *Store) watchNeed(ctx context.Context, n *need) {
	switch n.key.resource {
	case namespaces:
		s.watchObject(ctx, n, "/api/v1/namespaces", n.key.namespace)
	case serviceAccounts:
		s.watchObject(ctx, n, "/api/v1/namespaces/"+n.key.namespace+"/serviceaccounts", n.key.name)
	default:
		s.watchAzure(ctx, n)
	}
}

func (s *Store) watchObject(ctx context.Context, n *need, path, name string) {
	watch := Watch[Object]{
		Path: path, Field: "metadata.name", Value: name,
		Trim: func(object *Object) {
			object.Metadata.Annotations = s.cfg.keptAnnotations(object.Metadata.Annotations)
		},
		Replace: func(list []Object) {
			s.change(n, func() {
				n.exists = false
				for _, object := range list {
					if object.Metadata.Name == name {
						n.setObject(object.Metadata)
					}
				}
			})
		},
		Update: func(object Object) { s.change(n, func() { n.setObject(object.Metadata) }) },
		Delete: func(Object) { s.change(n, func() { n.exists = false }) },
		Report: func(err error) { s.report(&n.watchState, err) },
	}
	watch.Run(ctx, s.cfg.Client)
}

func (s *Store) watchAzure(ctx context.Context, n *need) {
	watch := Watch[azureObject]{
		Path:     "/apis/aadpodidentity.k8s.io/v1/namespaces/" + n.key.namespace + "/" + string(n.key.resource),
		Optional: true,
		Replace: func(list []azureObject) {
			s.change(n, func() {
				n.exists, n.azure = true, map[string]AzureSpec{}
				for _, object := range list {
					n.azure[object.Metadata.Name] = object.Spec
				}
			})
		},
		Update: func(object azureObject) { s.change(n, func() { n.azure[object.Metadata.Name] = object.Spec }) },
		Delete: func(object azureObject) { s.change(n, func() { delete(n.azure, object.Metadata.Name) }) },
		Report: func(err error) { s.report(&n.watchState, err) },
	}
	watch.Run(ctx, s.cfg.Client)
}
