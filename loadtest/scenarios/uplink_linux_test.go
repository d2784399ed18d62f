package scenarios

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

const guardVerdicts = "imds_proxy_uplink_guard_verdicts_total"

// ebpfNode is a node that routes in eBPF, with the dual-stack pods payments and reports.
type ebpfNode struct {
	*lab.AWS
	t                 *testing.T
	routing           *lab.EBPFRouting
	payments, reports *lab.Pod
}

func newEBPFNode(t *testing.T) *ebpfNode {
	t.Helper()
	lab.NeedsEBPF(t)
	networkNeedsIPv6(t)
	n := &ebpfNode{AWS: lab.NewAWS(t, "payments", "reports"), t: t}
	n.payments, n.reports = n.AddPod("payments", lab.DualStack()), n.AddPod("reports", lab.DualStack())
	n.routing = n.RouteInEBPF(n.payments, n.reports)
	n.SetPolicy(lab.RolePolicy(n.payments, n.reports))
	n.ProxyFlags = append(n.ProxyFlags, "--provider=aws") // detection has deadlines that an emulated machine can miss
	return n
}

// LaunchProxy gives the proxy only the capabilities that the chart does.
func (n *ebpfNode) LaunchProxy(config lab.ProxyConfig) (proxy *lab.Proxy) {
	networkMust(n.t, lab.WithCapabilities(func() error {
		proxy = n.AWS.LaunchProxy(config)
		return nil
	}, unix.CAP_NET_ADMIN, unix.CAP_BPF))
	return proxy
}

func (n *ebpfNode) StartProxy(config lab.ProxyConfig) *lab.Proxy {
	n.t.Helper()
	proxy := n.LaunchProxy(config)
	proxy.WaitReady()
	return proxy
}

// expectOwnRole first waits for STS, whose answer can be late on an emulated machine.
func (n *ebpfNode) expectOwnRole(pod *lab.Pod) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		if reply := pod.Get(lab.RolesPath+pod.Name, pod.TokenHeader()); reply.Reason() == "credential_unavailable" {
			return errors.New(reply.String())
		}
		return nil
	})
	networkExpectRole(n.t, n.AWS, pod, "")
	networkExpectRole(n.t, n.AWS, pod, networkOverIPv6)
}

func (n *ebpfNode) expectServed() {
	n.t.Helper()
	n.expectOwnRole(n.payments)
	n.expectOwnRole(n.reports)
	n.expectNodeReachesTheCloud()
}

func (n *ebpfNode) expectNodeReachesTheCloud() {
	n.t.Helper()
	expectRealService(n.t, n.Node, "")
	expectRealService(n.t, n.Node, networkOverIPv6)
}

// expectRealService fails the test unless the namespace gets the node's credentials.
func expectRealService(t *testing.T, from *lab.Namespace, base string) {
	t.Helper()
	token := "X-aws-ec2-metadata-token: " + from.Request(http.MethodPut, base+lab.TokenPath, lab.TokenTTL).Body
	if got := from.Read(base+lab.RolesPath+from.Read(base+lab.RolesPath, token), token); !strings.Contains(got, emulator.NodeSecret) {
		t.Errorf("%s did not reach the real service: %s", from.Name, got)
	}
}

// podOfKind adds a pod, or skips the test where the kernel lacks its kind of link.
// The guest machines of the end-to-end tests have them all.
func podOfKind(t *testing.T, add func(string, ...lab.PodOption) (*lab.Pod, error), name string, options ...lab.PodOption) *lab.Pod {
	t.Helper()
	pod, err := add(name, options...)
	if err != nil {
		t.Skip(err)
	}
	return pod
}

// refuseTables makes every write of the proxy's tables fail with EPERM, as AKS
// does, until the function that it returns is called. Another socket owns the name.
func refuseTables(t *testing.T, l *lab.Lab) (allow func()) {
	t.Helper()
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: l.Node.FD()})
	networkMust(t, err)
	t.Cleanup(func() { conn.Close() })
	const ownerFlag = 2
	attrs, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte("imds-proxy\x00")}, {Type: unix.NFTA_TABLE_FLAGS, Data: []byte{0, 0, 0, ownerFlag}},
	})
	networkMust(t, err)
	batch := []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}
	_, err = conn.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: batch},
		{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Create},
			Data:   append([]byte{unix.NFPROTO_INET, 0, 0, 0}, attrs...),
		},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: batch},
	})
	networkMust(t, err)
	return func() { conn.Close() }
}

func TestTheGuardServesPodsThatSkipNetfilterAndOutlivesTheProxy(t *testing.T) {
	t.Parallel()
	n := newEBPFNode(t)
	n.Node.Sysctl("net/ipv4/conf/all/rp_filter", "1")
	unguarded := n.StartProxy(lab.ProxyConfig{Flags: []string{"--uplink-guard=false"}})
	expectRealService(t, n.payments.Namespace, "")
	expectRealService(t, n.payments.Namespace, networkOverIPv6)
	unguarded.Stop()

	proxy := n.StartProxy(lab.ProxyConfig{})

	n.expectServed()
	if got := proxy.Metric(guardVerdicts, `verdict="turned_back"`); got < 8 {
		t.Errorf("%v connections were turned back, want 8", got)
	}
	if status := n.CLI("status").MustOutput(); !strings.Contains(status, "uplink guard on eth0: ") {
		t.Errorf("status does not show the guard:\n%s", status)
	}
	proxy.Kill()
	late := n.AddPod("late", lab.DualStack())
	n.routing.Add(late)
	for _, pod := range []*lab.Pod{n.payments, late} {
		expectShutOut(t, pod)
		networkExpectRefused(t, pod, networkOverIPv6+lab.InstanceIDPath)
	}
	n.expectNodeReachesTheCloud()
}

func TestTheGuardServesNetkitPods(t *testing.T) {
	t.Parallel()
	n := newEBPFNode(t)
	n.payments = podOfKind(t, n.AddNetkitPod, "payments")
	n.routing.Add(n.payments)
	expectRealService(t, n.payments.Namespace, "")
	proxy := n.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(n.payments, n.reports)})
	n.expectServed()

	// Its packets look like a new netkit pod's, so it is reset only after a wait.
	stranger := podOfKind(t, n.AddIPvlanPod, "stranger")
	if reply, err := stranger.Try(t.Context(), http.MethodPut, lab.TokenPath, lab.TokenTTL); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("an ipvlan pod got %v, %v; want a reset", reply, err)
	}
	proxy.Kill()
	late := podOfKind(t, n.AddNetkitPod, "late")
	n.routing.Add(late)
	expectShutOut(t, late)
}

func TestTheGuardResetsWhoeverCannotBeHeldToALink(t *testing.T) {
	t.Parallel()
	for name, add := range map[string]func(*ebpfNode) *lab.Pod{
		"macvlan": func(n *ebpfNode) *lab.Pod { return podOfKind(n.t, n.AddMacvlanPod, "stranger") },
		"ipvlan":  func(n *ebpfNode) *lab.Pod { return podOfKind(n.t, n.AddIPvlanPod, "stranger") },
		"bridged": func(n *ebpfNode) *lab.Pod { return n.AddPod("stranger", lab.Bridged(), lab.DualStack()) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newEBPFNode(t)
			pod := add(n)
			pod.Get(lab.InstanceIDPath)
			refuseTables(t, n.Lab)
			proxy := n.StartProxy(lab.ProxyConfig{})

			expectShutOut(t, pod)
			networkExpectRefused(t, pod, networkOverIPv6+lab.InstanceIDPath)
			if got := proxy.Metric(guardVerdicts, `verdict="reset"`); got != 2 {
				t.Errorf("%v resets were counted, want 2", got)
			}
		})
	}
}

func TestTheGuardClosesTheMomentAfterAFlush(t *testing.T) {
	t.Parallel()
	lab.NeedsEBPF(t)
	l, pod, proxy := servedPod(t)
	proxy.Pause()
	networkEditRules(t, l.Lab, (*nftables.Conn).FlushRuleset)
	networkMasquerade(t, l.Lab, nftables.ChainHookPostrouting, lab.NodeIPv4)

	expectShutOut(t, pod) // though its packets have the node's address
	expectRealService(t, l.Node, "")
}

func TestTheGuardClosesWireServerButNotItsOtherPorts(t *testing.T) {
	t.Parallel()
	const wireServer = "168.63.129.16"
	n := newEBPFNode(t)
	n.Cloud.AddAddress("lo", wireServer+"/32")
	for _, address := range []string{wireServer + ":80", wireServer + ":32526", wireServer + ":53", lab.MetadataIPv4 + ":53"} {
		n.Cloud.Serve(address, networkEchoPeer)
		n.payments.Read("http://" + address)
	}
	n.StartProxy(lab.ProxyConfig{})

	for _, port := range []string{":80", ":32526"} {
		n.Node.Read("http://" + wireServer + port)
		networkExpectRefused(t, n.payments, "http://"+wireServer+port)
	}
	n.payments.Read("http://" + wireServer + ":53")
	n.payments.Read("http://" + lab.MetadataIPv4 + ":53")
}

func TestEitherMechanismCarriesOnWithoutTheOther(t *testing.T) {
	t.Parallel()
	n := newEBPFNode(t)
	allow := refuseTables(t, n.Lab)
	neither := n.LaunchProxy(lab.ProxyConfig{Flags: []string{"--uplink-guard=false"}})
	neither.WaitLog("pods cannot be intercepted", "operation not permitted")
	lab.Eventually(t, func() error {
		if err := neither.CheckReady(); err == nil || !strings.HasSuffix(strings.TrimSpace(err.Error()), "the interception rules") {
			return fmt.Errorf("with neither: %w", err)
		}
		return nil
	})
	neither.Stop()

	proxy := n.StartProxy(lab.ProxyConfig{})
	n.expectServed()
	proxy.WaitLog("a guard is missing", `"table"`, "operation not permitted")
	awaitMetric(t, proxy, 1, "imds_proxy_intercept_guard_missing", `guard="table"`)

	allow()
	lab.Eventually(t, func() error { return n.CLI("intercept", "show").Run() })
}

// Where the lab can have no guard, as without root or before Linux 6.6, that is the cause here.
func TestWithoutTheGuardTheProxyServesByTheTableAndSaysWhatItLacks(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "payments")
	pod := l.AddPod("payments")
	cause := "capabilities BPF and NET_ADMIN"
	if err := lab.CheckEBPF(); err != nil && strings.Contains(err.Error(), "no tcx") {
		cause = "Linux 6.6"
	}
	var proxy *lab.Proxy
	networkMust(t, lab.WithCapabilities(func() error {
		proxy = l.LaunchProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod)})
		return nil
	}, unix.CAP_NET_ADMIN))
	proxy.WaitReady()

	networkExpectRole(t, l, pod, "")
	awaitMetric(t, proxy, 1, "imds_proxy_intercept_guard_missing", `guard="uplink"`)
	if status := l.CLI("status").MustOutput(); !strings.Contains(status, "missing guard uplink: ") || !strings.Contains(status, cause) {
		t.Errorf("status does not give the cause, %q:\n%s", cause, status)
	}
	if _, err := l.Node.Netlink.LinkByName(guardLink); err == nil {
		t.Error("the guard's link was left on the node")
	}
}

// shopPolicy gives the pods of the namespace shop the role payments.
const shopPolicy = "version: 1\nrules: [{name: shop, match: {namespaces: [shop]}, aws: {role: payments}}]"

func TestTheGuardFindsAPodsLinkByItsHostRouteWhereNoRecordNamesIt(t *testing.T) {
	t.Parallel()
	for _, cache := range []bool{true, false} {
		n := newEBPFNode(t)
		cluster := kubeapi.Attach(t, n.Lab, apiserver.New())
		object := cluster.PutPod(apiserver.Pod{Namespace: "shop", Name: "payments", IPs: []string{n.payments.IPv4.String()}})
		if cache {
			cluster.WriteRecord(apiserver.Sandbox{Pod: object, Addrs: n.payments.Addresses()})
		} else {
			networkMust(t, os.Remove(cluster.Results()))
		}
		n.StartProxy(lab.ProxyConfig{Policy: shopPolicy, Flags: cluster.Flags})
		networkExpectRole(t, n.AWS, n.payments, "")
	}
}

func TestAnEBPFRoutedPodThatReusesAnAddressGetsItsOwnRole(t *testing.T) {
	t.Parallel()
	n := newEBPFNode(t)
	cluster := kubeapi.Attach(t, n.Lab, apiserver.New())
	n.StartProxy(lab.ProxyConfig{Flags: cluster.Flags, Policy: lab.Policy(
		"  - {name: payments, match: {namespaces: [payments]}, aws: {role: payments}}\n",
		"  - {name: reports, match: {namespaces: [reports]}, aws: {role: reports}}\n")})
	for _, role := range []string{"payments", "reports", "payments", "reports"} {
		pod := cluster.StartPod(apiserver.Pod{Namespace: role, Name: role}, lab.At(netip.MustParseAddr("10.1.9.9")), lab.OnLink("lxc9"))
		n.routing.Add(pod.Pod)
		if got := n.RoleOf(pod.Pod); got != role {
			t.Errorf("%s got the role %s", role, got)
		}
		pod.Delete()
	}
}

func TestAPodThatIsAheadOfItsRecordGetsNoDataUntilItIsBoundAndIsThenServed(t *testing.T) {
	t.Parallel()
	n := newEBPFNode(t)
	cluster := kubeapi.Attach(t, n.Lab, apiserver.New())
	proxy := n.StartProxy(lab.ProxyConfig{Policy: shopPolicy, Flags: cluster.Flags})
	request := "PUT " + lab.TokenPath + " HTTP/1.0\r\n" + lab.TokenTTL + "\r\n\r\n"
	object := cluster.PutPod(apiserver.Pod{Namespace: "shop", Name: "payments"})

	early, never := n.payments.Dial(lab.MetadataIPv4+":80"), n.reports.Dial(lab.MetadataIPv4+":80")
	fmt.Fprint(early, request)
	_ = early.SetReadDeadline(time.Now().Add(50 * time.Millisecond))
	if got, err := io.ReadAll(early); len(got) > 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("before its record, the pod got %q, %v", got, err)
	}
	cluster.WriteRecord(apiserver.Sandbox{Pod: object, Addrs: n.payments.Addresses(), Links: []string{n.payments.HostLink}})

	_ = early.SetReadDeadline(time.Now().Add(lab.Patience))
	if got, err := io.ReadAll(early); !strings.Contains(string(got), " 200 ") {
		t.Errorf("after its record, the pod got %q, %v", got, err)
	}
	networkExpectRole(t, n.AWS, n.payments, "")

	// This one has a host route, but is no pod that the runtime knows.
	fmt.Fprint(never, request)
	_ = never.SetReadDeadline(time.Now().Add(lab.Patience))
	if got, err := io.ReadAll(never); len(got) > 0 || !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("with no record, the pod got %q, %v; want a reset", got, err)
	}
	awaitMetric(t, proxy, 1, guardVerdicts, `verdict="reset"`)
}
