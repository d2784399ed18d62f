package migrate

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/imds-proxy/imds-proxy/providers"
)

// egressPolicy is a Kubernetes NetworkPolicy that limits where its pods may connect.
// Policies only add up: a pod may use whatever any one of its policies allows.
type egressPolicy struct {
	name string
	pods selector
	// allows is set if it lets its pods reach the metadata service.
	allows bool
	// excepts is set if it cuts the metadata address out of a range that it allows.
	excepts bool
}

type egressRule struct {
	To []struct {
		IPBlock struct {
			CIDR   string
			Except []string
		}
	}
	Ports []egressPort
}

type egressPort struct {
	Protocol string
	Port     *intstr.IntOrString
	EndPort  int32
}

// parseEgress returns nil for a policy that limits only ingress.
func parseEgress(name string, data json.RawMessage) (*egressPolicy, error) {
	var spec struct {
		PodSelector metav1.LabelSelector
		PolicyTypes []string
		Egress      []egressRule
	}
	if err := json.Unmarshal(data, &spec); err != nil {
		return nil, err
	}
	if !slices.Contains(spec.PolicyTypes, "Egress") && (len(spec.PolicyTypes) > 0 || len(spec.Egress) == 0) {
		return nil, nil
	}
	parsed, err := metav1.LabelSelectorAsSelector(&spec.PodSelector)
	if err != nil {
		return nil, err
	}
	requirements, _ := parsed.Requirements()
	return &egressPolicy{
		name: name, pods: selector(requirements),
		allows:  slices.ContainsFunc(spec.Egress, egressRule.allowsMetadata),
		excepts: slices.ContainsFunc(spec.Egress, egressRule.exceptsMetadata),
	}, nil
}

// allowsMetadata goes by the IPv4 address, which clients use unless told otherwise, so
// that ::/0 does not undo a block of that address. The other ways to the service count
// only where a rule names exactly them.
func (r egressRule) allowsMetadata() bool {
	ipv4 := providers.MetadataAddrs()[0]
	if len(r.To) == 0 {
		return r.allowsPort(providers.MetadataPort)
	}
	otherWays := []netip.AddrPort{
		netip.AddrPortFrom(providers.MetadataAddrs()[1], providers.MetadataPort),
		// Some engines see a request only once imds-proxy 0.2 has redirected it to these.
		netip.MustParseAddrPort("169.254.169.169:8169"), netip.MustParseAddrPort("[fd69:6d64:73::1]:8169"),
	}
	for _, peer := range r.To {
		block := peer.IPBlock
		if holds(ipv4, block.CIDR) && !holds(ipv4, block.Except...) && r.allowsPort(providers.MetadataPort) {
			return true
		}
		only, _ := netip.ParsePrefix(block.CIDR) // a peer may be pods instead
		if only.IsSingleIP() && slices.ContainsFunc(otherWays, func(way netip.AddrPort) bool { return way.Addr() == only.Addr() && r.allowsPort(int32(way.Port())) }) {
			return true
		}
	}
	return false
}

func (r egressRule) exceptsMetadata() bool {
	for _, peer := range r.To {
		if slices.ContainsFunc(providers.MetadataAddrs(), func(addr netip.Addr) bool { return holds(addr, peer.IPBlock.Except...) }) {
			return true
		}
	}
	return false
}

// allowsPort is false for a port's name, which only a pod can have.
func (r egressRule) allowsPort(port int32) bool {
	return len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, func(p egressPort) bool {
		return cmp.Or(p.Protocol, "TCP") == "TCP" &&
			(p.Port == nil || p.Port.Type == intstr.Int && p.Port.IntVal <= port && port <= max(p.Port.IntVal, p.EndPort))
	})
}

func holds(addr netip.Addr, cidrs ...string) bool {
	return slices.ContainsFunc(cidrs, func(cidr string) bool {
		prefix, err := netip.ParsePrefix(cidr)
		return err == nil && prefix.Contains(addr)
	})
}
