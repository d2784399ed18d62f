package scenarios

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

const networkOverIPv6 = "http://[" + lab.MetadataIPv6 + "]"

func networkMust(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func networkNeedsIPv6(t *testing.T) {
	if !lab.HasIPv6() {
		lab.SkipOutsideCI(t, "the kernel has no IPv6")
	}
}

// networkBridgeNetfilter runs a test with bridged packets shown to the IP
// firewall, as kube-proxy and Docker need, and without.
func networkBridgeNetfilter(t *testing.T, test func(t *testing.T, configure func(*lab.Lab))) {
	for name, value := range map[string]string{"with bridge-netfilter": "1", "without bridge-netfilter": "0"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			networkNeedsIPv6(t)
			_, absent := os.Stat("/proc/sys/net/bridge")
			if absent != nil && value == "1" {
				lab.SkipOutsideCI(t, "br_netfilter is not loaded")
			}
			test(t, func(l *lab.Lab) {
				if absent == nil {
					l.Node.Sysctl("net/bridge/bridge-nf-call-iptables", value)
					l.Node.Sysctl("net/bridge/bridge-nf-call-ip6tables", value)
				}
			})
		})
	}
}

// networkExpectRole fetches credentials at a base URL, which "" is the IPv4 metadata address.
func networkExpectRole(t *testing.T, l *lab.AWS, pod *lab.Pod, base string) {
	t.Helper()
	token := "X-aws-ec2-metadata-token: " + pod.Request(http.MethodPut, base+lab.TokenPath, lab.TokenTTL).Body
	if got := l.RoleIn(pod.Read(base+lab.RolesPath+pod.Name, token)); got != pod.Name {
		t.Errorf("%s got the role %s", pod.Name, got)
	}
}

var networkEchoPeer = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	host, _, _ := net.SplitHostPort(r.RemoteAddr)
	_, _ = io.WriteString(w, host)
})

func metadataLike(addr netip.Addr) string {
	if addr.Is6() {
		return "[" + lab.MetadataIPv6 + "]:80"
	}
	return lab.MetadataIPv4 + ":80"
}

// nodeNetwork lists a node's links, addresses, routing rules and routes. It leaves out
// IPv6's link-local ones, which the kernel adds in its own time.
func nodeNetwork(t *testing.T, l *lab.Lab) (all []string) {
	t.Helper()
	links, linksErr := l.Node.Netlink.LinkList()
	addresses, addressesErr := l.Node.Netlink.AddrList(nil, netlink.FAMILY_ALL)
	rules, rulesErr := l.Node.Netlink.RuleList(netlink.FAMILY_ALL)
	routes, routesErr := l.Node.Netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	networkMust(t, errors.Join(linksErr, addressesErr, rulesErr, routesErr))
	for _, link := range links {
		all = append(all, link.Attrs().Name)
	}
	for _, address := range addresses {
		all = append(all, address.String())
	}
	for _, rule := range rules {
		all = append(all, rule.String())
	}
	for _, route := range routes {
		all = append(all, route.String())
	}
	slices.Sort(all)
	return slices.DeleteFunc(all, func(item string) bool { return strings.Contains(item, "fe80:") || strings.Contains(item, "ff00:") })
}

// Calico and Talos choose the node's address from all that it has.
func TestTheProxyPutsNoLinkAddressOrRouteOnTheNode(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "payments")
	pod := l.AddPod("payments")
	before := nodeNetwork(t, l.Lab)

	l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod)})

	expectAtBoth(t, l, pod.Namespace, pod.Name)
	if after := nodeNetwork(t, l.Lab); !slices.Equal(before, after) {
		t.Errorf("the node had\n%q\nand has\n%q", before, after)
	}
}

func TestWithInterceptNoneTheCallerIsTheSourceAddressAndNothingIsTouched(t *testing.T) {
	t.Parallel()
	l, pod, _ := servedPod(t, "--intercept=none", "--listen="+lab.NodeIPv4+":8169")
	networkExpectRole(t, l, pod, "http://"+lab.NodeIPv4+":8169")
	if traces := append(proxyTraces(t, l.Node), proxyTraces(t, pod.Namespace)...); len(traces) > 0 {
		t.Errorf("the node and the pod have %v", traces)
	}
}
