package doctor

import (
	"bytes"
	"cmp"
	"fmt"
	"net/http"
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

const kubeProxyURL = "http://127.0.0.1:10249"

// checkKubeProxy finds the mode that kube-proxy really runs in, whatever its flags say.
func checkKubeProxy(n *node) finding {
	inKernel, evidence, err := n.kubeProxyModesInKernel()
	var running string
	if reply, err := n.get(kubeProxyURL+"/proxyMode", false); err == nil && reply.status == http.StatusOK && len(reply.body) < 32 {
		running = strings.TrimSpace(string(reply.body)) + " mode"
		evidence = append(evidence, fmt.Sprintf("%s/proxyMode says %s", kubeProxyURL, running))
	}
	if len(inKernel) == 1 && running != "" && strings.HasPrefix(inKernel[0], running) {
		running = inKernel[0]
	}
	rules := strings.Join(inKernel, " and ")
	cleanup := []string{"# Stale rules do not harm imds-proxy, but can break Services. Reboot the node, or stop kube-proxy and run:", "kube-proxy --cleanup"}
	var f finding
	switch flag := kubeProxyFlag(); {
	case len(evidence) == 0 && err != nil:
		f = notChecked("%v", err)
	case len(evidence) == 0:
		f = passed("no kube-proxy runs here")
	case running == "" && len(inKernel) > 1:
		f = warning("it left rules of %s", rules).WithFix(cleanup...)
	case running != "" && rules != "" && rules != running:
		f = warning("it runs in %s, but the kernel holds rules of %s", running, rules).WithFix(cleanup...)
	case !strings.HasPrefix(cmp.Or(running, rules), flag):
		f = warning("it runs in %s, though its flags say --proxy-mode=%s; imds-proxy works with either", cmp.Or(running, rules), flag).
			WithFix("# With --config, kube-proxy ignores its flags. The mode is in that file:", "kubectl -n kube-system edit configmap kube-proxy")
	case running == "":
		f = passed("its rules are those of %s", rules).WithEvidence(kubeProxyURL + " does not answer")
	default:
		f = passed("it runs in %s; imds-proxy works with any mode", running)
	}
	return f.WithEvidence(evidence...)
}

// kubeProxyModesInKernel describes each mode that has rules in the kernel. A description starts with the mode's name.
func (n *node) kubeProxyModesInKernel() (modes, evidence []string, err error) {
	add := func(mode, sign string) {
		if !slices.Contains(modes, mode) {
			modes, evidence = append(modes, mode), append(evidence, sign+" exists")
		}
	}
	if linkNamed("kube-ipvs0") != nil {
		add("ipvs mode", "the link kube-ipvs0")
	}
	fw, err := n.firewall()
	for _, c := range fw.chains {
		if c.table == "kube-proxy" {
			add("nftables mode", c.String())
		} else if c.jumpsTo(kubeProxyChain) {
			add(fmt.Sprintf("iptables mode (%s back end)", c.backend()), fmt.Sprintf("a jump to %s from %s", kubeProxyChain, c))
		}
	}
	return modes, evidence, err
}

// kubeProxyFlag returns kube-proxy's --proxy-mode. Inside a pod it cannot see that process, and returns "".
func kubeProxyFlag() string {
	// Each network namespace has its own net/dev. Unlike ns/net, that file needs no privilege to stat.
	ours, _ := os.Stat("/proc/self/net/dev")
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline") // the pattern is well formed
	for _, file := range files {
		line, _ := os.ReadFile(file) // the process may have ended
		if !bytes.Contains(line, []byte("--proxy-mode")) {
			continue
		}
		words := strings.FieldsFunc(string(line), func(r rune) bool { return r == 0 || r == '=' })
		// A node that runs clusters in containers has other nodes' processes too.
		theirs, _ := os.Stat(filepath.Join(filepath.Dir(file), "net/dev"))
		if i := slices.Index(words, "--proxy-mode"); filepath.Base(words[0]) == "kube-proxy" && os.SameFile(theirs, ours) && i > 0 && i+1 < len(words) {
			return words[i+1]
		}
	}
	return ""
}

// A podRange holds the pods' address ranges according to one source, such as flannel.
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
	flannel := podRange{"flannel's network", flannelNetworks("/run/flannel/subnet.env", n.CNICacheDir)}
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
func bridgeSubnets() (subnets []netip.Prefix) {
	bridge := cmp.Or(linkNamed("cni0"), linkNamed("cbr0"))
	if bridge == nil {
		return nil
	}
	addrs, _ := netlink.AddrList(bridge, netlink.FAMILY_ALL) // the link may have gone
	for _, addr := range addrs {
		if !addr.IP.IsLinkLocalUnicast() {
			subnets = append(subnets, prefixesIn(addr.IPNet.String())...)
		}
	}
	return subnets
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

// flannelNetworks reads the pods' ranges from flannel's own file. The proxy's pod cannot see that file. So
// there it uses the settings that flannel's CNI plugin saves for each pod beside the CNI cache, and reads
// the routes in the newest of them.
func flannelNetworks(ownFile, cniCacheDir string) []netip.Prefix {
	if env, err := os.ReadFile(ownFile); err == nil {
		return prefixesIn(strings.Join(regexp.MustCompile(`_NETWORK=.*`).FindAllString(string(env), -1), " "))
	}
	files, _ := filepath.Glob(filepath.Join(cniCacheDir, "flannel", "*"))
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
