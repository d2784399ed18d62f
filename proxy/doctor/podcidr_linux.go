package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

// A podRange is where one source, such as flannel, says that pods' addresses lie.
type podRange struct {
	source string
	ranges []netip.Prefix
}

func (c podRange) String() string {
	return fmt.Sprintf("%s is %s", c.source, strings.Trim(fmt.Sprint(c.ranges), "[]"))
}

// excludes reports whether c has ranges of p's family, and none of them holds p.
func (c podRange) excludes(p netip.Prefix) bool {
	return slices.ContainsFunc(c.ranges, func(r netip.Prefix) bool { return r.Addr().Is4() == p.Addr().Is4() }) &&
		!slices.ContainsFunc(c.ranges, func(r netip.Prefix) bool { return r.Bits() <= p.Bits() && r.Contains(p.Addr()) })
}

func checkPodCIDR(n *node) finding {
	if n.StaticCallers {
		return notChecked(staticCallers)
	}
	bridge := podRange{"the subnet of the pods' bridge", bridgeSubnets()}
	flannel := podRange{"flannel's network", n.flannelNetworks()}
	assigned := podRange{"the node's pod CIDR", n.assignedCIDRs()}
	clusterCIDR := podRange{"kube-proxy's clusterCIDR", n.kubeProxyCIDRs()}

	// Plugins without a bridge are left out, since most keep address pools of their own.
	var agreed, mismatches []string
	for _, pair := range [][2]podRange{
		{assigned, flannel}, {assigned, clusterCIDR}, {bridge, assigned}, {bridge, flannel}, {bridge, clusterCIDR},
	} {
		switch inner, outer := pair[0], pair[1]; {
		case len(inner.ranges) == 0 || len(outer.ranges) == 0:
		case slices.ContainsFunc(inner.ranges, outer.excludes):
			mismatches = append(mismatches, fmt.Sprintf("%s, but %s", inner, outer))
		default:
			agreed = append(agreed, fmt.Sprintf("%s, and %s", inner, outer))
		}
	}
	switch {
	case len(mismatches) > 0:
		return warning("CIDR mismatch: pods are served all the same, but their ClusterIPs and DNS can time out").WithEvidence(mismatches...).WithFix(
			"# Make the network plugin's range the cluster's pod CIDR, then restart its pods. For flannel that is Network in:",
			"kubectl -n kube-flannel edit configmap kube-flannel-cfg")
	case len(agreed) > 0:
		return passed("the ranges agree: %s", agreed[0])
	}
	return notChecked("there are no two ranges to compare, as when the network plugin keeps its own pools")
}

// prefixesIn returns the ranges in a text, except default routes.
func prefixesIn(text string) (prefixes []netip.Prefix) {
	for _, word := range regexp.MustCompile(`[0-9a-fA-F.:]+/\d+`).FindAllString(text, -1) {
		if p, err := netip.ParsePrefix(word); err == nil && p.Bits() > 0 {
			prefixes = append(prefixes, p.Masked())
		}
	}
	return prefixes
}

// bridgeSubnets returns the networks of the addresses on the pods' bridge.
func bridgeSubnets() []netip.Prefix {
	bridge := cmp.Or(linkNamed("cni0"), linkNamed("cbr0"))
	if bridge == nil {
		return nil
	}
	addrs, _ := netlink.AddrList(bridge, netlink.FAMILY_ALL) // the link may have gone
	addrs = slices.DeleteFunc(addrs, func(addr netlink.Addr) bool { return addr.IP.IsLinkLocalUnicast() })
	return prefixesIn(fmt.Sprint(addrs))
}

func (n *node) assignedCIDRs() []netip.Prefix {
	c, err := n.cluster()
	if err != nil || n.NodeName == "" {
		return nil
	}
	// A node that cannot be read gives no range.
	object, _ := kube.Get[struct {
		Spec struct{ PodCIDRs []netip.Prefix }
	}](n.ctx, c.client, "/api/v1/nodes/"+n.NodeName)
	return object.Spec.PodCIDRs
}

func (n *node) kubeProxyCIDRs() []netip.Prefix {
	// The field's name, case and type vary between releases.
	reply, _ := n.get(kubeProxyURL+"/configz", false)
	return prefixesIn(string(regexp.MustCompile(`(?i)"clusterCIDRs?":\s*(\[[^\]]*\]|"[^"]*")`).Find(reply.body)))
}

// flannelNetworks reads the routes in the newest of the settings that flannel's CNI plugin
// saves for each pod, beside the CNI cache. The proxy's pod cannot see flannel's own file.
func (n *node) flannelNetworks() []netip.Prefix {
	files, _ := filepath.Glob(filepath.Join(n.CNICacheDir, "flannel", "*"))
	var newest time.Time
	var settings []byte
	for _, file := range files {
		if info, err := os.Stat(file); err == nil && info.ModTime().After(newest) {
			newest = info.ModTime()
			settings, _ = os.ReadFile(file) // the pod may have gone
		}
	}
	return prefixesIn(string(regexp.MustCompile(`"routes":\s*\[[^\]]*`).Find(settings)))
}
