// Package kube is the client of the Kubernetes API server. It follows this node's
// pods, mints their service account tokens, and records Events.
//
// It decodes objects into small structs of its own, because the clientset, the
// generated API types and informers would each cost memory on every node.
package kube

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/go-logr/logr/funcr"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

// A starting proxy makes two requests for each namespace and service account
// of its pods, and the rate limit must not hold a full node back.
const (
	requestsPerSecond = 100
	requestBurst      = 200
)

// Config says how to reach the API server.
type Config struct {
	// Kubeconfig is a file. If it is empty, $KUBECONFIG, ~/.kube/config and the
	// pod's own service account are tried, in that order.
	Kubeconfig string
	// Context is the kubeconfig's context, if not its current one.
	Context string
	// REST, if set, is used in place of any kubeconfig.
	REST *rest.Config
	// NodeName is needed for a Store, for Events and for LiftTaint.
	NodeName string
	// Logger, if set, also receives client-go's log, which is global to the process.
	Logger *zap.Logger
}

// Client talks to one API server.
type Client struct {
	rest     *rest.RESTClient
	settings *rest.Config
	http     *http.Client
	node     string
	log      *zap.Logger
	events   *eventQueue
	// reachable is notified when a watch reaches the server again after an outage.
	reachable lifecycle.Broadcast
}

// New reads the kubeconfig. It calls nothing over the network.
func New(cfg Config) (*Client, error) {
	log := cfg.Logger
	if log == nil {
		log = zap.NewNop()
	} else {
		klog.SetLogger(funcr.New(func(_, line string) {
			log.Info("Kubernetes client", zap.String("detail", line))
		}, funcr.Options{}))
	}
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

	httpClient, err := rest.HTTPClientFor(settings)
	if err != nil {
		return nil, fmt.Errorf("load the credentials for the Kubernetes API server: %w", err)
	}
	client, err := rest.UnversionedRESTClientForConfigAndClient(settings, httpClient)
	if err != nil {
		return nil, fmt.Errorf("make a client of the Kubernetes API server: %w", err)
	}
	return &Client{rest: client, settings: settings, http: httpClient, node: cfg.NodeName, log: log, events: newEventQueue()}, nil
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

// NodeName is the node that the client acts for.
func (c *Client) NodeName() string { return c.node }
