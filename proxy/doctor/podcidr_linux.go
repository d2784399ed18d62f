package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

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
	links, err := n.network()
	if err != nil {
		return notChecked("%v", err)
	}
	bridge := podRange{"the subnet of the pods' bridge", append(links.subnets("cni0"), links.subnets("cbr0")...)}
	flannel, clusterCIDR, assigned := n.flannelNetwork(), n.kubeProxyCIDR(), n.assignedCIDR()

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

func (n *node) assignedCIDR() podRange {
	assigned := podRange{source: "the node's pod CIDR"}
	c, err := n.cluster()
	if err != nil || n.NodeName == "" {
		return assigned
	}
	ctx, cancel := context.WithTimeout(n.ctx, callTimeout)
	defer cancel()
	// A node that cannot be read gives no range.
	object, _ := kube.Get[struct {
		Spec struct {
			PodCIDRs []string `json:"podCIDRs"`
		} `json:"spec"`
	}](ctx, c.client, "/api/v1/nodes/"+n.NodeName)
	assigned.ranges = prefixesIn(strings.Join(object.Spec.PodCIDRs, " "))
	return assigned
}

func (n *node) kubeProxyCIDR() podRange {
	c := podRange{source: "kube-proxy's clusterCIDR"}
	// The field's name, case and type vary between releases.
	reply, _ := n.get(kubeProxyURL+"/configz", false)
	c.ranges = prefixesIn(string(regexp.MustCompile(`(?i)"clusterCIDRs?":\s*(\[[^\]]*\]|"[^"]*")`).Find(reply.body)))
	return c
}

// flannelNetwork reads flannel's own file. A pod does not have that file, so there it
// reads the newest of the settings that flannel's CNI plugin saves beside the CNI cache.
func (n *node) flannelNetwork() podRange {
	c := podRange{source: "flannel's network"}
	if env, err := os.ReadFile("/run/flannel/subnet.env"); err == nil {
		for line := range strings.Lines(string(env)) {
			if name, value, _ := strings.Cut(line, "="); strings.HasSuffix(name, "_NETWORK") {
				c.ranges = append(c.ranges, prefixesIn(value)...)
			}
		}
		return c
	}
	dir := filepath.Join(n.CNICacheDir, "flannel")
	entries, _ := os.ReadDir(dir) // absent without flannel
	var newest os.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && (newest == nil || info.ModTime().After(newest.ModTime())) {
			newest = info
		}
	}
	if newest == nil {
		return c
	}
	var saved struct {
		IPAM struct {
			Routes []struct {
				Dst string `json:"dst"`
			} `json:"routes"`
		} `json:"ipam"`
	}
	if data, err := os.ReadFile(filepath.Join(dir, newest.Name())); err == nil && json.Unmarshal(data, &saved) == nil {
		for _, route := range saved.IPAM.Routes {
			c.ranges = append(c.ranges, prefixesIn(route.Dst)...)
		}
	}
	return c
}
