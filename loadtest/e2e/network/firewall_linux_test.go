//go:build e2e

package network

import (
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

func TestPodsAreServedOnANodeThatDropsAllThatTheySend(t *testing.T) {
	t.Parallel()
	eachIPTables(t, func(t *testing.T, backend string) {
		l := lab.NewAWS(t, "payments", "reports")
		pods := []*lab.Pod{l.AddPod("payments", lab.DualStack()), l.AddPod("reports", lab.DualStack(), lab.Bridged())}
		l.Node.Serve(":9000", says("the node"))
		for _, pod := range pods {
			pod.Read("http://" + lab.NodeIPv4 + ":9000")
		}
		sh(l.Node, backend, `
			for t in iptables ip6tables; do
				for link in veth+ `+lab.BridgeName+`; do $t -t raw -A PREROUTING -i $link -j DROP; done
				$t -A INPUT -i lo -j ACCEPT
				$t -A INPUT -i eth0 -j ACCEPT
				$t -P INPUT DROP
				$t -P FORWARD DROP
			done`)
		l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pods...)})

		for _, pod := range pods {
			expectBlocked(t, pod, lab.NodeIPv4+":9000")
			expectOwnRole(t, l, pod)
			pod.Read("http://[" + lab.MetadataIPv6 + "]" + lab.InstanceIDPath)
		}
	})
}
