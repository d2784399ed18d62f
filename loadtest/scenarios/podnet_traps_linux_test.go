package scenarios

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// aimAt makes a neighbour that routes everything through the pod. No proxy enters it, which
// is as if it had flushed its rules, and its link does not pass the node's fence.
func aimAt(t *testing.T, pod *lab.Pod) *lab.Namespace {
	t.Helper()
	networkNeedsIPv6(t)
	neighbour := lab.NewNamespace(t, "the neighbour")
	pod.Connect("net1", neighbour, "eth0")
	for _, net := range [][4]string{{"192.0.2.1", "192.0.2.2", "/24", "0.0.0.0/0"}, {"2001:db8::1", "2001:db8::2", "/64", "::/0"}} {
		pod.AddAddress("net1", net[0]+net[2])
		pod.AddNeighbour("net1", net[1], neighbour.Link("eth0").Attrs().HardwareAddr)
		neighbour.AddAddress("eth0", net[1]+net[2])
		neighbour.AddNeighbour("eth0", net[0], pod.Link("net1").Attrs().HardwareAddr)
		neighbour.AddRoute("eth0", net[3], net[0])
	}
	return neighbour
}

func takeMetadataAddresses(n *lab.Namespace) {
	n.AddAddress("lo", lab.MetadataIPv4+"/32")
	n.AddAddress("lo", lab.MetadataIPv6+"/128")
}

func TestAPodKeepsPort80AndTheListenersPortIfItHadItFirst(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "early", "late")
	early, late := l.AddPod("early"), l.AddPod("late")
	for _, port := range []int{80, lab.ListenerPort, lab.ListenerPort + 1} {
		early.Serve(fmt.Sprint(":", port), saying("its own"))
	}
	l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(early, late)})
	late.Serve(":80", saying("its own"))

	for _, pod := range []*lab.Pod{early, late} {
		expectAtBoth(t, l, pod.Namespace, pod.Name)
		expectSays(t, l.Node, "http://"+pod.IPv4.String(), "its own")
		expectSays(t, pod.Namespace, "http://127.0.0.1", "its own")
	}
	expectSays(t, l.Node, fmt.Sprintf("http://%s:%d", early.IPv4, lab.ListenerPort), "its own")
}

// On some clouds the address is also the DNS server.
func TestOtherPortsOfTheMetadataAddressLeaveThePod(t *testing.T) {
	t.Parallel()
	l, pod, _ := servedPod(t)
	l.Cloud.Serve(lab.MetadataIPv4+":53", networkEchoPeer)
	expectSays(t, pod.Namespace, "http://"+lab.MetadataIPv4+":53", pod.IPv4.String())

	var server net.PacketConn
	networkMust(t, l.Cloud.Do(func() (err error) {
		server, err = net.ListenPacket("udp", lab.MetadataIPv4+":53")
		return err
	}))
	defer server.Close()
	conn, err := pod.DialContext(t.Context(), "udp", lab.MetadataIPv4+":53")
	networkMust(t, err)
	defer conn.Close()
	_, _ = conn.Write([]byte("query"))
	_ = server.SetReadDeadline(time.Now().Add(lab.Patience))
	_, _, err = server.ReadFrom(make([]byte, 8))
	networkMust(t, err)
}

func TestANeighbourThatRoutesTheAddressThroughAPodNeverReachesItsListener(t *testing.T) {
	t.Parallel()
	l, pod, proxy := servedPod(t)
	neighbour := aimAt(t, pod)
	for _, client := range clientsIn(t, l, neighbour) {
		client.expect(connectionRefused)
		client.expectNoConnection(lab.ListenerPort)
	}

	// Now only the listener's own settings stand in the way. The kernel would accept for a paused proxy.
	proxy.Pause()
	pod.EditRules((*nftables.Conn).FlushRuleset)
	takeMetadataAddresses(pod.Namespace)
	pod.Serve(":81", saying("the control"))
	for _, client := range clientsIn(t, l, neighbour) {
		expectSays(t, neighbour, "http://"+netip.AddrPortFrom(client.server, 81).String(), "the control")
		client.expectNoConnection(80, lab.ListenerPort)
	}
}

// addMesh gives a pod a mesh's redirects, and a sidecar that repeats each inbound request
// from inside the pod. It returns the count of those requests.
func addMesh(pod *lab.Pod) *atomic.Int32 {
	const inbound, outbound = 15006, 15001
	redirect := func(port uint16) []expr.Any {
		return []expr.Any{
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, &expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}},
			&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, port)}, &expr.Redir{RegisterProtoMin: 1},
		}
	}
	leaveLoopback := []expr.Any{
		&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("lo\x00")}, &expr.Verdict{Kind: expr.VerdictReturn},
	}
	nat := func(name string, hook *nftables.ChainHook) nftables.Chain {
		return nftables.Chain{Name: name, Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: nftables.ChainPriorityNATDest}
	}
	pod.AddChain(nat("inbound", nftables.ChainHookPrerouting), redirect(inbound))
	pod.AddChain(nat("outbound", nftables.ChainHookOutput), leaveLoopback, redirect(outbound))

	var repeated atomic.Int32
	pod.Serve(fmt.Sprint(":", inbound), &httputil.ReverseProxy{
		Transport: pod.Client().Transport,
		Rewrite: func(r *httputil.ProxyRequest) {
			repeated.Add(1)
			r.Out.URL.Scheme, r.Out.URL.Host = "http", r.In.Host
		},
	})
	return &repeated
}

func TestAPodInAMeshIsServedAndItsSidecarRepeatsNoNeighboursRequest(t *testing.T) {
	t.Parallel()
	for name, namespace := range map[string]string{"by default": "blue", "with nestedContainers": "red"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t).startNested()
			pod := k.StartPod(kubePod(namespace, "meshed"))
			repeated, neighbour := addMesh(pod.Pod), aimAt(t, pod.Pod)
			expectAtBoth(t, k.AWS, pod.Namespace, namespace)

			pod.Serve(":81", saying("the control"))
			expectSays(t, neighbour, "http://192.0.2.1:81", "the control")
			expectAtBoth(t, k.AWS, neighbour, connectionRefused)
			if repeated.Load() != 1 {
				t.Errorf("the sidecar repeated %d requests, want only the control", repeated.Load())
			}
		})
	}
}

// A sidecar would dial the IPv4 address for such a connection, from inside the pod.
func TestANeighboursPacketForTheMappedMetadataAddressNeverReachesAMeshsRules(t *testing.T) {
	t.Parallel()
	_, pod, _ := servedPod(t)
	addMesh(pod)
	neighbour := aimAt(t, pod)
	sendSYN := func(to string) {
		networkMust(t, neighbour.Do(func() error {
			fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_TCP)
			if err != nil {
				return err
			}
			defer unix.Close(fd)
			const checksumOffset = 16
			syn := []byte{0x30, 0x39, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 5 << 4, 0x02, 0xff, 0xff, 0, 0, 0, 0}
			return errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_CHECKSUM, checksumOffset),
				unix.Sendto(fd, syn, 0, &unix.SockaddrInet6{Addr: netip.MustParseAddr(to).As16()}))
		}))
	}
	// A new link may lose the first packets. Sent again, each is still the same connection.
	lab.Eventually(t, func() error {
		sendSYN(lab.MetadataIPv4)
		sendSYN("192.0.2.1") // the control
		if tracked := trackedConnections(t, pod); tracked != "1" {
			return fmt.Errorf("the mesh's rules have seen %s connections, want only the control", tracked)
		}
		return nil
	})
}

func TestAPodsOtherPacketsPayForOneRuleAndNoConnectionTracking(t *testing.T) {
	t.Parallel()
	networkNeedsIPv6(t)
	l, pod, _ := servedPod(t)
	expectAtBoth(t, l, pod.Namespace, pod.Name)

	rules := map[nftables.TableFamily]int{}
	for _, chain := range proxyHooks(t, pod.Namespace) {
		list, err := pod.Nftables().GetRules(chain.Table, chain)
		networkMust(t, err)
		rules[chain.Table.Family] += len(list)
	}
	// IPv6 has a second spelling of the IPv4 address.
	if len(rules) != 2 || rules[nftables.TableFamilyIPv4] != 1 || rules[nftables.TableFamilyIPv6] != 2 {
		t.Errorf("the rules on hooks, by family, are %v", rules)
	}
	if tracked := trackedConnections(t, pod); tracked != "0" {
		t.Errorf("%s connections are tracked", tracked)
	}

	addMesh(pod)
	expectAtBoth(t, l, pod.Namespace, pod.Name)
	if trackedConnections(t, pod) == "0" {
		t.Error("the control failed: with NAT, no connection is tracked either")
	}
}

func trackedConnections(t *testing.T, pod *lab.Pod) string {
	t.Helper()
	var count []byte
	networkMust(t, pod.Do(func() (err error) {
		count, err = os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
		return err
	}))
	return strings.TrimSpace(string(count))
}

func TestAPodThatHasTheAddressItselfKeepsItsOwnEmulator(t *testing.T) {
	t.Parallel()
	networkNeedsIPv6(t)
	l := lab.NewAWS(t, "early", "late")
	early, late := l.AddPod("early"), l.AddPod("late")
	takeMetadataAddresses(early.Namespace)
	l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(early, late)})
	expectAtBoth(t, l, late.Namespace, late.Name)
	takeMetadataAddresses(late.Namespace)

	for _, pod := range []*lab.Pod{early, late} {
		pod.Serve(":80", saying("its own emulator"))
		expectSays(t, pod.Namespace, lab.InstanceIDPath, "its own emulator")
		expectSays(t, pod.Namespace, networkOverIPv6+lab.InstanceIDPath, "its own emulator")
	}

	late.RemoveAddress("lo", lab.MetadataIPv4+"/32")
	late.RemoveAddress("lo", lab.MetadataIPv6+"/128")
	awaitAtBoth(t, l, late.Namespace, late.Name)
}

// wg-quick gives its rules no priority, so the kernel puts them before all others.
func TestARoutingRuleThatAPodAddsForATunnelComesFirst(t *testing.T) {
	t.Parallel()
	_, pod, _ := servedPod(t)
	farEnd := aimAt(t, pod)
	takeMetadataAddresses(farEnd)
	farEnd.Serve(":80", saying("the far end"))

	rule := netlink.NewRule()
	rule.Table = 51820
	networkMust(t, pod.Netlink.RouteAdd(&netlink.Route{Table: rule.Table, LinkIndex: pod.Link("net1").Attrs().Index, Gw: net.ParseIP("192.0.2.2")}))
	networkMust(t, pod.Netlink.RuleAdd(rule))

	expectSays(t, pod.Namespace, lab.InstanceIDPath, "the far end")
}

// Every caller's address is loopback, so none of these can go by the address.
func TestTokensLimitsAndForwardedRequestsGoByThePod(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	pod, twin := k.StartPod(kubePod("red", "api"), lab.DualStack()), k.StartPod(kubePod("red", "twin"))

	token := pod.TokenHeader()
	pod.Read(lab.RolesPath+"red", token)
	if reply := twin.Get(lab.RolesPath+"red", token); reply.Status != http.StatusUnauthorized {
		t.Errorf("another pod's token got %d", reply.Status)
	}

	for forwardedFor, want := range map[netip.Addr]int{
		pod.IPv4: http.StatusOK, pod.IPv6: http.StatusOK, netip.IPv6Loopback(): http.StatusOK, twin.IPv4: http.StatusForbidden,
	} {
		if reply := pod.Request(http.MethodPut, lab.TokenPath, lab.TokenTTL, "X-Forwarded-For: "+forwardedFor.String()); reply.Status != want {
			t.Errorf("a request forwarded for %s got %d, want %d", forwardedFor, reply.Status, want)
		}
	}

	// The proxy closes silent connections after a while, so a slow machine may need more than the limit.
	lab.Eventually(t, func() error {
		for range 40 {
			pod.Dial(lab.MetadataIPv4 + ":80")
		}
		return clientsIn(t, k.AWS, pod.Namespace)[0].check("429 limit", lab.Patience)
	})
	expectAtBoth(t, k.AWS, twin.Namespace, "red")

	// The next pod at the address inherits neither the token nor the connections.
	pod.Delete()
	next := k.StartPod(kubePod("red", "next"), lab.At(pod.IPv4))
	k.wantRole(next.Pod, "red")
	if reply := next.Get(lab.RolesPath+"red", token); reply.Status != http.StatusUnauthorized {
		t.Errorf("its predecessor's token got %d", reply.Status)
	}
}

func TestAPodsBufferSizesDoNotApplyToTheProxysSockets(t *testing.T) {
	t.Parallel()
	const small, huge = 256 << 10, "16777216 16777216 16777216"
	l := lab.NewAWS(t)
	pod := l.AddPod("greedy")
	pod.Sysctl("net/ipv4/tcp_rmem", huge)
	pod.Sysctl("net/ipv4/tcp_wmem", huge)
	proxy := l.StartProxy(lab.ProxyConfig{Policy: lab.Policy(pod.Rule()), Flags: unlimited().Flags})
	requests := []byte(strings.Repeat("GET "+lab.InstanceIDPath+" HTTP/1.1\r\nHost: imds\r\n\r\n", 50_000))
	// held sends megabytes of requests, reads no reply, and returns the most that the kernel held for the server.
	held := func(address string, port uint16) (most int) {
		conn := pod.Dial(fmt.Sprint(address, ":", port))
		defer conn.Close()
		networkMust(t, conn.(*net.TCPConn).SetReadBuffer(4<<10))
		_ = conn.SetWriteDeadline(time.Now().Add(time.Second))
		_, _ = conn.Write(requests)
		for range 20 {
			most = max(most, pod.SocketMemory(port))
			time.Sleep(10 * time.Millisecond)
		}
		return most
	}

	pod.Listen("127.0.0.1:81")
	if bytes := held("127.0.0.1", 81); bytes < 4*small {
		t.Fatalf("the control failed: an ordinary server holds only %d bytes", bytes)
	}
	if bytes := held(lab.MetadataIPv4, 80); bytes > small {
		t.Errorf("the kernel holds %d bytes for the proxy", bytes)
	}
	proxy.Pause()
	defer proxy.Signal(syscall.SIGCONT)
	if bytes := held(lab.MetadataIPv4, 80); bytes == 0 || bytes > small {
		t.Errorf("the kernel holds %d bytes for a connection that is yet to be accepted", bytes)
	}
}
