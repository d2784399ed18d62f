package migrate

import (
	"context"
	"encoding/json"
	"net/netip"
	"path"
	"regexp"
	"slices"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

// NetworkPolicy is one that names the metadata address. No engine sees a request to
// imds-proxy, so it will neither allow nor block one.
type NetworkPolicy struct {
	Kind string `json:"kind"`
	// Name is NAMESPACE/NAME, or NAME for a policy of the whole cluster.
	Name   string   `json:"name"`
	Ranges []string `json:"ranges"`
}

// kubernetesKind is the one kind whose meaning migrate knows. The others are only listed.
const kubernetesKind = "NetworkPolicy"

var networkPolicyKinds = []struct{ kind, path string }{
	{kubernetesKind, "/apis/networking.k8s.io/v1/networkpolicies"},
	{"AdminNetworkPolicy", "/apis/policy.networking.k8s.io/v1alpha1/adminnetworkpolicies"},
	{"Calico NetworkPolicy", "/apis/crd.projectcalico.org/v1/networkpolicies"},
	{"Calico GlobalNetworkPolicy", "/apis/crd.projectcalico.org/v1/globalnetworkpolicies"},
	{"Calico GlobalNetworkSet", "/apis/crd.projectcalico.org/v1/globalnetworksets"},
	{"CiliumNetworkPolicy", "/apis/cilium.io/v2/ciliumnetworkpolicies"},
	{"CiliumClusterwideNetworkPolicy", "/apis/cilium.io/v2/ciliumclusterwidenetworkpolicies"},
}

// addressText finds addresses wherever an engine's format keeps them.
var addressText = regexp.MustCompile(`"([0-9a-fA-F][0-9a-fA-F.:]+)(/\d+)?"`)

func (c *cluster) readNetworkPolicies(ctx context.Context, r *inventory.Reader) {
	type object struct {
		kube.Object
		Spec, Specs json.RawMessage
	}
	c.networkPolicies, c.egress = []NetworkPolicy{}, map[string][]*egressPolicy{}
	for _, source := range networkPolicyKinds {
		for _, o := range inventory.List[object](ctx, r, source.path, inventory.Optional) {
			name := path.Join(o.Metadata.Namespace, o.Metadata.Name)
			if ranges := metadataRanges(string(o.Spec) + string(o.Specs)); len(ranges) > 0 {
				c.networkPolicies = append(c.networkPolicies, NetworkPolicy{source.kind, name, ranges})
			}
			if source.kind != kubernetesKind {
				continue
			}
			if egress, err := parseEgress(o.Metadata.Name, o.Spec); err != nil {
				c.note("NOT CHECKED: the NetworkPolicy %s cannot be read: %v.", name, err)
			} else if egress != nil {
				c.egress[o.Metadata.Namespace] = append(c.egress[o.Metadata.Namespace], egress)
			}
		}
	}
	c.findBlocks()
}

// metadataRanges lists the ranges that hold the metadata address, but not those
// that hold every address.
func metadataRanges(spec string) []string {
	var ranges []string
	for _, match := range addressText.FindAllStringSubmatch(spec, -1) {
		addr, err := netip.ParseAddr(match[1])
		if err != nil {
			continue
		}
		prefix, err := netip.ParsePrefix(match[1] + match[2])
		if err != nil {
			prefix = netip.PrefixFrom(addr, addr.BitLen())
		}
		if slices.ContainsFunc(providers.MetadataAddrs(), prefix.Contains) && prefix.Bits() > 0 {
			ranges = append(ranges, prefix.String())
		}
	}
	slices.Sort(ranges)
	return slices.Compact(ranges)
}
