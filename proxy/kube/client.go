// Package kube is the client of the Kubernetes API server. It follows this node's
// pods, mints their service account tokens, and records Events.
//
// It decodes objects into small structs of its own, because the clientset, the
// generated API types and informers would each cost memory on every node.
package kube

import (
	"cmp"
	"errors"
	"fmt"

	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/imds-proxy/imds-proxy/internal/share"
)

// A starting proxy makes two requests for each namespace and service account
// of its pods, and the rate limit must not hold a full node back. Those requests, requests for
// tokens, and all other requests each have this limit, so that no token delays the recognition of a pod.
const (
	requestsPerSecond = 100
	requestBurst      = 200
)

// Config says how to reach the API server.
type Config struct {
	// Kubeconfig is a file. If it is empty, $KUBECONFIG, ~/.kube/config and the
	// pod's own service account are tried, in that order.
	Kubeconfig string
	// Context names the kubeconfig's context. If it is empty, the current context is used.
	Context string
	// REST, if set, is used in place of any kubeconfig.
	REST *rest.Config
	// NodeName is needed for a Store, for Events and for taints.
	NodeName string
	// Logger, if set, gets the failures of watches and Events.
	Logger *zap.Logger
}

// Client talks to one API server.
type Client struct {
	rest     *rest.RESTClient
	settings *rest.Config
	node     string
	log      *zap.Logger
	events   *eventQueue
	// Namespaces take turns at the requests for their pods' dependencies, and at those for tokens.
	dependencyTurns, tokenTurns *share.Queue
}

// New reads the kubeconfig. It calls nothing over the network.
func New(cfg Config) (*Client, error) {
	settings, err := restConfig(cfg)
	if err != nil {
		return nil, err
	}
	// The scheme holds only Status, the type in which the server explains a failure.
	scheme := runtime.NewScheme()
	scheme.AddUnversionedTypes(schema.GroupVersion{Version: "v1"}, &metav1.Status{})
	settings.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	settings.ContentType = runtime.ContentTypeJSON
	settings.AcceptContentTypes = runtime.ContentTypeJSON
	settings.UserAgent = "imds-proxy"
	settings.QPS, settings.Burst = requestsPerSecond, requestBurst

	client, err := rest.UnversionedRESTClientFor(settings)
	if err != nil {
		return nil, fmt.Errorf("make a client of the Kubernetes API server: %w", err)
	}
	return &Client{
		rest: client, settings: settings, node: cfg.NodeName, log: cmp.Or(cfg.Logger, zap.NewNop()), events: newEventQueue(),
		dependencyTurns: share.NewQueue(requestsPerSecond, requestBurst), tokenTurns: share.NewQueue(requestsPerSecond, requestBurst),
	}, nil
}

func restConfig(cfg Config) (*rest.Config, error) {
	if cfg.REST != nil {
		return rest.CopyConfig(cfg.REST), nil
	}
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = cfg.Kubeconfig
	rules.MigrationRules = nil // they would write to the home directory
	overrides := &clientcmd.ConfigOverrides{CurrentContext: cfg.Context}
	settings, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("found no Kubernetes cluster: this is not a pod with a service account token, and no kubeconfig names one; pass --kubeconfig")
	}
	if err != nil {
		return nil, fmt.Errorf("load the kubeconfig: %w", err)
	}
	settings.DisableCompression = true
	return settings, nil
}

// Server is the API server's URL.
func (c *Client) Server() string { return c.settings.Host }
