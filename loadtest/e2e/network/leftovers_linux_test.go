//go:build e2e

package network

import (
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
)

func TestDoctorNamesThePeersRulesWhichTheFenceOvertakesAndItsFixRemovesThem(t *testing.T) {
	t.Parallel()
	eachIPTables(t, func(t *testing.T, backend string) {
		l := lab.NewAWS(t, "payments")
		pod, outsider := l.AddPod("payments"), l.AddPod("outsider", lab.Unmounted())
		const innocent = "-A PREROUTING -d 10.96.0.1/32 -j DNAT --to-destination 10.0.0.1"
		sh(l.Node, backend, `
			M="-d 169.254.169.254/32 -p tcp --dport 80"
			iptables -t nat -A PREROUTING $M -i veth+ -j DNAT --to-destination 10.0.0.10:8181
			iptables -t nat `+innocent+`
			iptables -t nat -A PREROUTING $M ! -i eth0 -j DNAT --to-destination 10.0.0.10:3100
			iptables -t nat -N aad-metadata
			iptables -t nat -A aad-metadata ! -s 127.0.0.1/32 $M -j DNAT --to-destination 127.0.0.1:2579
			iptables -t nat -A aad-metadata -j RETURN
			iptables -t nat -A PREROUTING -j aad-metadata`)
		reports.Doctor(t, l.Lab).Expect("leftover-rules", "warning", "pods are probably refused", "kube2iam and kiam", "for aad-pod-identity")

		l.Node.Serve(":8181", says("kube2iam"))
		if got := outsider.Read("/"); got != "kube2iam" {
			t.Fatalf("the old proxy's rule does not work: got %q", got)
		}
		l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod)})
		expectOwnRole(t, l, pod)
		expectBlocked(t, outsider, metadata)
		paste(l.Lab, reports.Doctor(t, l.Lab).Expect("leftover-rules", "warning", "the fence comes first", "port 8181").Finding("leftover-rules"))

		want := "-P PREROUTING ACCEPT\n" + innocent + "\n-A PREROUTING -j aad-metadata"
		if got := sh(l.Node, backend, "iptables -t nat -S PREROUTING"); got != want {
			t.Errorf("the fix left\n%s", got)
		}
		reports.Doctor(t, l.Lab).Expect("leftover-rules", "warning", "may still run", "port 8181")
	})
}

func TestARedirectAtTheEarliestPriorityGetsNoRequestAndDoctorsFixRemovesIt(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t)
	outsider := l.AddPod("outsider", lab.Unmounted())
	l.Node.Serve(":9000", says("other"))
	nft(l.Node, "table ip site { chain early { type nat hook prerouting priority -199; ip daddr 169.254.169.254 tcp dport 80 redirect to 9000; }; }")
	l.Node.AddAddress(outsider.HostLink, "10.9.9.9/32") // which redirect needs
	if got := outsider.Read("/"); got != "other" {
		t.Fatalf("the redirect does not work: got %q", got)
	}

	l.StartProxy(lab.ProxyConfig{})

	expectBlocked(t, outsider, metadata)
	paste(l.Lab, reports.Doctor(t, l.Lab).Expect("leftover-rules", "warning", "nftables table ip site").Finding("leftover-rules"))
	if rules := listing(l.Node); strings.Contains(rules, "redirect") {
		t.Errorf("the fix left\n%s", rules)
	}
}

func TestDoctorNamesKubeProxysBackEndAndAFlagThatItsConfigOverrode(t *testing.T) {
	t.Parallel()
	eachIPTables(t, func(t *testing.T, backend string) {
		l := lab.NewAWS(t)
		l.Node.Serve("127.0.0.1:10249", says("iptables"))
		sh(l.Node, backend, "iptables -N KUBE-EXTERNAL-SERVICES; iptables -A INPUT -j KUBE-EXTERNAL-SERVICES")
		reports.Doctor(t, l.Lab).Expect("kube-proxy", "ok", "it runs in iptables mode ("+backend+" back end)")

		standIn := l.Node.Command("sh", "-c", "read line", "--config=/etc/kube-proxy.conf", "--proxy-mode=ipvs")
		standIn.Args[0] = "kube-proxy"
		if _, err := standIn.StdinPipe(); err != nil || standIn.Start() != nil {
			t.Fatal("cannot start the stand-in", err)
		}
		reports.Doctor(t, l.Lab).Expect("kube-proxy", "warning", "it runs in iptables mode", "its flags say --proxy-mode=ipvs")
	})
}

func TestDoctorIgnoresRulesThatNoPacketReaches(t *testing.T) {
	t.Parallel()
	eachIPTables(t, func(t *testing.T, backend string) {
		l := lab.NewAWS(t)
		// Flushing the built-in chains leaves the other chains behind.
		sh(l.Node, backend, `
			iptables -N KUBE-EXTERNAL-SERVICES
			iptables -A INPUT -p udp -j ACCEPT
			iptables -t nat -N aad-metadata
			iptables -t nat -A aad-metadata -d 169.254.169.254/32 -p tcp --dport 80 -j DNAT --to-destination 127.0.0.1:2579`)
		nft(l.Node, "table ip site { flags dormant; chain early { type nat hook prerouting priority -100; ip daddr 169.254.169.254 tcp dport 80 redirect to 9000; }; }")

		reports.Doctor(t, l.Lab).Expect("leftover-rules", "ok").Expect("kube-proxy", "ok", "no kube-proxy")
	})
}
