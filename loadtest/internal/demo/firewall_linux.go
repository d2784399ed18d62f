package demo

import (
	"net/http"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

func tellFirewall(n narrator) {
	l, pods, policy := newAWS(n.t)
	n.title("A node whose firewall drops everything that pods send")
	dropAllFromPods(n.t, l.Node)
	l.StartProxy(lab.ProxyConfig{Policy: policy})
	pod := pods.payments

	n.chapter("With imds-proxy and the same policy")
	n.say("The pod reaches nothing, not even its node.")
	n.hangs(pod, http.MethodGet, "http://"+lab.NodeIPv4+"/")

	n.say("It still gets its role, because the proxy listens inside the pod's network namespace.")
	token := pod.TokenHeader()
	role := l.RoleIn(n.read(pod, lab.RolesPath+pod.Read(lab.RolesPath, token), token))
	n.expect(role, pod.Name)
	n.reply(green, "200 credentials of "+l.IMDS.RoleARN(role))
	n.print("", "")
}

// dropAllFromPods lets packets in only from loopback and the uplink. It comes before
// routing and NAT, so no other rule can save a pod's packet.
func dropAllFromPods(t lab.T, node *lab.Namespace) {
	conn := &nftables.Conn{NetNS: node.FD()}
	table := conn.AddTable(&nftables.Table{Name: "firewall", Family: nftables.TableFamilyIPv4})
	chain := conn.AddChain(&nftables.Chain{
		Name: "prerouting", Table: table, Type: nftables.ChainTypeFilter, Policy: new(nftables.ChainPolicyDrop),
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw,
	})
	for _, link := range []string{"lo", "eth0"} {
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Meta{Register: 1, Key: expr.MetaKeyIIF},
			&expr.Cmp{Register: 1, Data: binaryutil.NativeEndian.PutUint32(uint32(node.Link(link).Attrs().Index))},
			&expr.Verdict{Kind: expr.VerdictAccept},
		}})
	}
	if err := conn.Flush(); err != nil {
		t.Fatalf("add the node's firewall: %v", err)
	}
}
