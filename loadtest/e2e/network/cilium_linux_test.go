//go:build e2e

package network

import (
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
)

func TestDoctorTakesCiliumsMasqueradeRuleToMeanThatPodsPassTheFence(t *testing.T) {
	t.Parallel()
	eachIPTables(t, func(t *testing.T, backend string) {
		l := lab.NewAWS(t)
		l.Node.Connect("cilium_host", l.Node, "cilium_net")
		l.StartProxy(lab.ProxyConfig{Flags: []string{"--uplink-guard=false"}})
		sh(l.Node, backend, "iptables -t nat -N CILIUM_POST_nat; iptables -t nat -A POSTROUTING -j CILIUM_POST_nat")
		reports.Doctor(t, l.Lab).Expect("ebpf", "failure")
		sh(l.Node, backend, "iptables -t nat -A CILIUM_POST_nat -s 10.1.0.0/16 -m comment --comment 'cilium masquerade non-cluster' -j MASQUERADE")
		reports.Doctor(t, l.Lab).Expect("ebpf", "ok", "does not route past netfilter")
	})
}
