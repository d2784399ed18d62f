// Package fleet asks the proxies of a whole cluster, through the API server, and
// folds their answers. It runs the node's own commands in each proxy's pod, so
// the proxy listens on no port for it, and nodes of any release can be read.
package fleet

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"time"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

// Config says which nodes to ask, and how.
type Config struct {
	REST *rest.Config
	// ProxyNamespace is found if it is empty.
	ProxyNamespace string
	// Selector and Names each narrow the nodes, if set.
	Selector string
	Names    []string
	// Parallel is how many nodes are asked at once, and Timeout how long each may take.
	Parallel int
	Timeout  time.Duration
	Progress func(text string)
}

// Fleet is the chosen nodes of one cluster.
type Fleet struct {
	cfg   Config
	core  corev1client.CoreV1Interface
	nodes []*node
	// installations are all that were found, on whichever nodes.
	installations []*inventory.Installation
}

type node struct {
	*inventory.Node
	// proxy and installation are nil on a node without a proxy.
	proxy        *inventory.Pod
	installation *inventory.Installation
}

func (n *node) name() string { return n.Metadata.Name }

// Open finds the nodes and their proxies.
func Open(ctx context.Context, cfg Config) (*Fleet, error) {
	client, err := kube.New(kube.Config{REST: cfg.REST})
	if err != nil {
		return nil, err
	}
	f := &Fleet{cfg: cfg}
	settings := rest.CopyConfig(cfg.REST)
	settings.QPS = -1 // Parallel is the limit
	settings.ContentType = "application/json"
	if f.core, err = corev1client.NewForConfig(settings); err != nil {
		return nil, err
	}
	cfg.Progress("finding the proxies")
	if f.installations, err = inventory.FindInstallations(ctx, client, cfg.ProxyNamespace); err != nil {
		return nil, err
	}
	query := url.Values{"labelSelector": {cfg.Selector}}
	if len(cfg.Names) == 1 {
		query.Set("fieldSelector", "metadata.name="+cfg.Names[0])
	}
	listed, err := kube.List[*inventory.Node](ctx, client, inventory.NodesPath, query)
	if err != nil {
		return nil, err
	}
	return f, f.choose(listed)
}

func (f *Fleet) choose(listed []*inventory.Node) error {
	byName := map[string]*node{}
	for _, object := range listed {
		if name := object.Metadata.Name; len(f.cfg.Names) == 0 || slices.Contains(f.cfg.Names, name) {
			byName[name] = &node{Node: object}
			f.nodes = append(f.nodes, byName[name])
		}
	}
	for _, name := range f.cfg.Names {
		if byName[name] == nil {
			return fmt.Errorf("there is no node %q; 'kubectl get nodes' lists them", name)
		}
	}
	if len(f.nodes) == 0 {
		return fmt.Errorf("no node matches the selector %q", f.cfg.Selector)
	}
	for _, installation := range f.installations {
		for _, pod := range installation.Pods {
			if n := byName[pod.Spec.NodeName]; n != nil && (n.proxy == nil || compareProxies(pod, n.proxy) > 0) {
				n.proxy, n.installation = pod, installation
			}
		}
	}
	return nil
}

// compareProxies orders the two pods that a node has during an upgrade. They
// share a control socket, and the newer one that works has the most commands.
func compareProxies(a, b *inventory.Pod) int {
	health := func(p *inventory.Pod) int {
		switch {
		case p.Status.Phase != "Running":
			return 0
		case p.Metadata.DeletionTimestamp != "" || !p.Status.Conditions.Has("Ready"):
			return 1
		}
		return 2
	}
	return cmp.Or(cmp.Compare(health(a), health(b)), cmp.Compare(a.Metadata.CreationTimestamp, b.Metadata.CreationTimestamp))
}
