// Package kube is the proxy's client of the Kubernetes API server.
//
// It decodes into the caller's own small structs. The clientset, the generated
// API types and an informer for each watched object would each cost memory on
// every node.
package kube

import (
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/go-logr/logr/funcr"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
)

// A full node starts with up to two requests for each of its namespaces and
// service accounts, and must not take long over them.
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
	// NodeName is needed for all but Get and List.
	NodeName string
	// Logger, if set, also becomes the destination of client-go's own log, which
	// is one for the whole process.
	Logger *zap.Logger
	// Transport replaces the kubeconfig's connection settings, for tests that
	// run on fake time.
	Transport http.RoundTripper
}

// Client talks to one API server.
type Client struct {
	rest     *rest.RESTClient
	settings *rest.Config
	http     *http.Client
	server   string
	node     string
	log      *zap.Logger
	events   *eventQueue

	mu sync.Mutex
	// reachable is closed, and replaced, when a watch finds the server back.
	reachable chan struct{}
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
	httpClient, err := rest.HTTPClientFor(settings)
	if err != nil {
		return nil, fmt.Errorf("load the credentials for the Kubernetes API server: %w", err)
	}
	client, err := rest.UnversionedRESTClientForConfigAndClient(settings, httpClient)
	if err != nil {
		return nil, fmt.Errorf("make a client of the Kubernetes API server: %w", err)
	}
	return &Client{
		rest: client, settings: settings, http: httpClient, server: settings.Host, node: cfg.NodeName, log: log,
		events: newEventQueue(), reachable: make(chan struct{}),
	}, nil
}

func restConfig(cfg Config) (*rest.Config, error) {
	settings := &rest.Config{Host: "http://api.invalid", Transport: cfg.Transport}
	if cfg.REST != nil {
		settings = rest.CopyConfig(cfg.REST)
	} else if cfg.Transport == nil {
		rules := clientcmd.NewDefaultClientConfigLoadingRules()
		rules.ExplicitPath = cfg.Kubeconfig
		rules.MigrationRules = nil // they would write to the home directory
		var err error
		settings, err = clientcmd.NewNonInteractiveDeferredLoadingClientConfig(
			rules, &clientcmd.ConfigOverrides{CurrentContext: cfg.Context}).ClientConfig()
		if clientcmd.IsEmptyConfig(err) {
			return nil, errors.New("found no Kubernetes cluster: this is not a pod with a service account token, and no kubeconfig names one; pass --kubeconfig")
		}
		if err != nil {
			return nil, fmt.Errorf("load the kubeconfig: %w", err)
		}
	}
	// The scheme holds Status alone, which is how the server explains a failure.
	scheme := runtime.NewScheme()
	scheme.AddUnversionedTypes(schema.GroupVersion{Version: "v1"}, &metav1.Status{})
	settings.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	settings.ContentType = runtime.ContentTypeJSON
	settings.AcceptContentTypes = runtime.ContentTypeJSON
	settings.UserAgent = "imds-proxy"
	settings.QPS, settings.Burst = requestsPerSecond, requestBurst
	if cfg.REST == nil {
		settings.DisableCompression = true
	}
	return settings, nil
}

// Server is the API server's URL.
func (c *Client) Server() string { return c.server }

// NodeName is the node that the client acts for.
func (c *Client) NodeName() string { return c.node }
