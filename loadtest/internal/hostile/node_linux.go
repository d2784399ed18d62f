package hostile

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// Namespace is the hostile one.
	Namespace = "hostile"
	// Forgers is how many of its pods claim a made-up identity, at full size.
	Forgers = 80
	// MadeUp names that identity in each cloud, and no cloud knows it.
	MadeUp = "made-up"
	// QuietNamespaces is how many other namespaces have an identity in each cloud.
	QuietNamespaces = 10
	// RelayedPath is a small value of the metadata service of a node in no cloud.
	RelayedPath = "/native/id"

	largePaths = "/native/large/"
)

// Homes are the clouds that the node must be in, since only Azure has API
// versions, and only a node in no cloud relays replies.
func Homes() []providers.CloudName { return []providers.CloudName{providers.Azure, providers.None} }

// Node serves all three clouds, with the default limits. The hostile namespace does
// no harm until its [Node.Streams] are sent, or its file is edited.
type Node struct {
	*lab.Lab
	Clouds  *lab.Federation
	Cluster *kubeapi.Cluster
	Proxy   *lab.Proxy

	t    lab.T
	home providers.CloudName
	// The forgers have no grant. The other two have the identity that the team's file gives.
	forgers       []*lab.Pod
	cycler, asker *lab.Pod
	files         map[string]string
}

// NewNode starts a node in one of the [Homes], with that many forgers.
func NewNode(t lab.T, home providers.CloudName, forgers int) *Node {
	t.Helper()
	n, api := &Node{t: t, home: home}, apiserver.New()
	n.startClouds(api.Cluster())
	n.Cluster = kubeapi.Attach(t, n.Lab, api)
	n.writePolicy()

	api.PutServiceAccount(Namespace, "forger", map[string]string{
		"azure.workload.identity/client-id": lab.ClientID(MadeUp),
		"iam.gke.io/gcp-service-account":    emulator.GoogleEmail(MadeUp),
		"eks.amazonaws.com/role-arn":        roleARN(MadeUp),
	})
	for i := range forgers {
		n.forgers = append(n.forgers, n.startPod(Namespace, fmt.Sprint("forger-", i), "forger"))
	}
	n.cycler, n.asker = n.startPod(Namespace, "cycler", teamAccount), n.startPod(Namespace, "asker", teamAccount)
	n.Proxy = n.StartProxy(lab.ProxyConfig{Flags: slices.Concat(n.Cluster.Flags, n.Clouds.Flags,
		[]string{"--policy-configmap=kube-system/policy", "--annotations=irsa,workload-identity,gke"})})
	return n
}

func (n *Node) startClouds(cluster emulator.Cluster) {
	if n.home == providers.Azure {
		azure := lab.NewAzureWith(n.t, emulator.AzureConfig{}, emulator.EntraConfig{Cluster: cluster})
		n.Lab, n.Clouds = azure.Lab, azure.Federate(cluster, providers.AWS, providers.GCP)
		n.Clouds.Azure = azure
		n.ProxyFlags = append(n.ProxyFlags, "--azure-tenant-id="+emulator.AzureTenantID)
		return
	}
	n.Lab = lab.New(n.t)
	n.Clouds = n.Federate(cluster, providers.AWS, providers.Azure, providers.GCP)
	n.ProxyFlags = []string{"--provider=none", "--upstream=http://" + lab.MetadataIPv4}
	large := make([]byte, 1<<20)
	n.ServeMetadata(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := []byte(r.URL.Path)
		if strings.HasPrefix(r.URL.Path, largePaths) {
			body = large
		}
		_, _ = w.Write(body) // the proxy may have given up
	}))
}

func (n *Node) startPod(namespace, name, account string) *lab.Pod {
	return n.Cluster.StartPod(apiserver.Pod{Namespace: namespace, Name: name, ServiceAccount: account}).Pod
}

// StartQuietPod starts the first pod of one of the [QuietNamespaces]. The pod, its
// namespace and its identities all have the same name.
func (n *Node) StartQuietPod(number int) *lab.Pod {
	return n.startPod(quietName(number), quietName(number), quietAccount)
}

func quietName(number int) string { return fmt.Sprint("quiet-", number) }
