package load

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	proxyName = "imds-proxy"
	// identities is how many the pods share: one for each namespace.
	identities = 10
)

// spec describes a Kubernetes node.
type spec struct {
	cloud                     cloud
	pods, rules, staleRecords int
	callers                   int           // how many of the pods send requests
	session                   time.Duration // the lifetime of AWS credentials, if not an hour
	// limited keeps the default rate limit. Otherwise the limiter still runs,
	// but with a limit that no pod can reach.
	limited bool
}

func (b *bench) usual(c cloud, callers int) spec {
	return spec{cloud: c, pods: b.Pods, rules: 100, staleRecords: 1000, callers: callers}
}

// node is a running proxy with its pods.
type node struct {
	t          lab.T
	lab        *lab.Lab
	aws        *lab.AWS // nil on Azure
	azure      *lab.Azure
	federation *lab.Federation // nil unless the node is in no cloud
	cluster    *kubeapi.Cluster
	pods       []*lab.Pod
	callers    []*lab.Pod // the first of the pods
	named      int        // how many pods have been given a name
	config     lab.ProxyConfig
	proxy      *lab.Proxy
}

func identityOf(pod int) string { return fmt.Sprint("team-", pod%identities) }

func (b *bench) newNode(s spec) *node {
	n := &node{t: b.t}
	var names []string
	for i := range identities {
		names = append(names, identityOf(i))
	}
	api := apiserver.New()
	switch s.cloud {
	case none:
		n.lab = lab.New(b.t)
		n.federation = n.lab.Federate(api.Cluster(), providers.AWS, providers.Azure, providers.GCP)
		n.aws, n.azure = n.federation.AWS, n.federation.Azure
		n.lab.ProxyFlags = append([]string{"--provider=none"}, n.federation.Flags...)
	case azure:
		n.azure = lab.NewAzure(b.t, names...)
		n.lab = n.azure.Lab
	default:
		n.aws = lab.NewAWS(b.t, names...)
		n.aws.STS.SetLifetime(s.session)
		n.lab = n.aws.Lab
		// The real STS speaks TLS, whose code and root certificates take memory.
		n.lab.ServeTLS(n.aws.STS)
		n.lab.ProxyFlags = append(n.lab.ProxyFlags, "--aws-sts-endpoint="+lab.EntraURL)
	}
	n.cluster = kubeapi.Attach(b.t, n.lab, api)
	for i := range s.staleRecords {
		gone := apiserver.Pod{Namespace: identityOf(i), Name: fmt.Sprint("gone-", i), UID: fmt.Sprintf("00000000-0000-4000-8000-%012d", i)}
		addr := netip.AddrFrom4([4]byte{10, 4, byte(i >> 8), byte(i)})
		n.cluster.WriteRecord(apiserver.Sandbox{Pod: gone, Addrs: []netip.Addr{addr}, Links: []string{fmt.Sprint("gone", i)}})
	}
	for range max(s.pods, s.callers) {
		pod := n.cluster.StartPod(n.nextPod())
		pod.Object.IPs = []string{pod.IPv4.String()} // which makes its phase Running
		n.cluster.PutPod(pod.Object)
		n.pods = append(n.pods, pod.Pod)
	}
	n.callers = n.pods[:s.callers]

	n.config = lab.ProxyConfig{Policy: n.policyOf(s.rules), Flags: n.cluster.Flags}
	if !s.limited {
		n.config.Env = []string{"IMDS_PROXY_POD_RATE_LIMIT=1000000"}
	}
	n.proxy = n.lab.StartProxy(n.config)
	return n
}

// nextPod is a pod of a Deployment, with the usual labels.
func (n *node) nextPod() apiserver.Pod {
	number := n.named
	n.named++
	return apiserver.Pod{
		Namespace: identityOf(number), Name: fmt.Sprintf("api-7c9d8f6b5d-%05d", number), ServiceAccount: "api",
		Labels: map[string]string{
			"app.kubernetes.io/name": "api", "app.kubernetes.io/instance": identityOf(number),
			"pod-template-hash": "7c9d8f6b5d", "tier": "backend",
		},
		Annotations: map[string]string{"prometheus.io/scrape": "true", "prometheus.io/port": "9090"},
	}
}

// policyOf has so many rules, of which only the last few match any pod.
func (n *node) policyOf(count int) string {
	var rules []string
	for i := range count {
		name := identityOf(i)
		if i < count-identities {
			name = fmt.Sprint("elsewhere-", i)
		}
		grants := fmt.Sprintf("    aws: {role: %s}\n    azure: [{clientId: %s}]\n", name, lab.ClientID(name))
		if n.federation != nil {
			grants = n.federation.Trust(name, "api")
		}
		rules = append(rules, fmt.Sprintf(`  - name: %[1]s
    match: {namespaces: [%[1]s], serviceAccounts: ["api*"], podLabels: tier=backend}
`, name)+grants)
	}
	return lab.Policy(rules...)
}

// calls gives each caller one connection of the workload.
func (n *node) calls(w workload) (calls []call) {
	for i, pod := range n.callers {
		calls = append(calls, call{pod, 1, w.request(n, pod, identityOf(i))})
	}
	if w.onePod {
		calls[0].connections = len(calls)
		return calls[:1]
	}
	return calls
}

func (n *node) subject(name string, calls []call) *subject {
	return &subject{name: name, pid: n.proxy.PID(), calls: calls}
}

func (n *node) expect(pod *lab.Pod, got, want string) {
	if got != want {
		n.t.Fatalf("%s got the identity %s, not %s", pod.Name, got, want)
	}
}

func (n *node) apiRequests() int { return len(n.cluster.Requests("", "")) }
