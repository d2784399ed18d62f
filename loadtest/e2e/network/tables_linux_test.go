//go:build e2e

package network

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
)

var update = flag.Bool("update", false, "rewrite the golden text")

// closedAt is the chain whose name holds the time of installation.
var closedAt = regexp.MustCompile(`\n\s*chain closed-at-\d+ {\s*}`)

// listing leaves out the counters.
func listing(ns *lab.Namespace) string {
	return ns.Command("nft", "--stateless", "list", "ruleset").MustOutput() + "\n"
}

func TestNftReadsTheTablesAsTheyWereMeant(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t)
	l.StartProxy(lab.ProxyConfig{})

	const golden = "testdata/tables.nft"
	got := closedAt.ReplaceAllString(listing(l.Node), "")
	if *update {
		if err := os.WriteFile(golden, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	// Both pass through the same nft, so that its version does not matter.
	reference := lab.NewNamespace(t, "reference")
	reference.Command("nft", "-f", golden).MustOutput()
	if want := listing(reference); got != want {
		t.Errorf("the kernel holds\n%s\nbut %s means\n%s", got, golden, want)
	}
}

func TestEditsWithNftAreRepaired(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t)
	proxy := l.StartProxy(lab.ProxyConfig{Flags: []string{"--uplink-guard=false"}})
	outsider := l.AddPod("outsider", lab.Unmounted())
	want := closedAt.ReplaceAllString(listing(l.Node), "")
	for i, edit := range []string{
		"flush ruleset",
		"flush table inet imds-proxy",
		"insert rule inet imds-proxy before-nat ip saddr 10.1.0.2 accept",
		"add table inet imds-proxy { flags dormant; }",
		"flush chain bridge imds-proxy services",
		"rename chain inet imds-proxy after-nat other",
		// As a firewall service does that saved our tables with its own.
		"flush ruleset\n" + want + "delete chain bridge imds-proxy bridged",
	} {
		nft(l.Node, edit)
		lab.Eventually(t, func() error {
			if repairs := proxy.Metric("imds_proxy_intercept_repairs_total"); int(repairs) <= i || listing(l.Node) != want {
				return fmt.Errorf("%v repairs after %q", repairs, edit)
			}
			return nil
		})
		expectBlocked(t, outsider, metadata)
	}
}

func TestRestoresOf5000RulesNeitherDisturbPodsNorHideAFlush(t *testing.T) {
	t.Parallel()
	l, pod, proxy := servedPod(t)
	var iptables, nftables strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&iptables, "-A SERVICES -d 10.96.%d.%d -p tcp --dport 80 -j DNAT --to 10.1.9.9\n", i/250, i%250)
		fmt.Fprintf(&nftables, "add rule ip other services ip daddr 10.96.%d.%d counter\n", i/250, i%250)
	}
	restore := func() *lab.Cmd {
		cmd := l.Node.Command("iptables-nft-restore")
		cmd.Stdin = strings.NewReader("*nat\n:SERVICES - [0:0]\n-A PREROUTING -j SERVICES\n" + iptables.String() + "COMMIT\n")
		return cmd
	}
	restore().MustOutput()
	expectOwnRole(t, l, pod)
	reports.Doctor(t, l.Lab).Expect("leftover-rules", "ok")
	if strings.Contains(proxy.Log(), "repaired") {
		t.Error("somebody else's rules were taken for damage")
	}

	for round := range 3 {
		busy := restore()
		if err := busy.Start(); err != nil {
			t.Fatal(err)
		}
		nft(l.Node, "add table ip other\nadd chain ip other services\nflush chain ip other services\n"+nftables.String()+"delete table inet imds-proxy")
		lab.Eventually(t, func() error {
			if repairs := proxy.Metric("imds_proxy_intercept_repairs_total"); int(repairs) <= round {
				return fmt.Errorf("%v repairs in round %d", repairs, round)
			}
			return nil
		})
		expectOwnRole(t, l, pod)
		if err := busy.Wait(); err != nil {
			t.Errorf("our repair broke the restore: %v", err)
		}
	}
}

func TestAServiceThatLeadsToTheRealServiceReachesNothing(t *testing.T) {
	t.Parallel()
	eachIPTables(t, func(t *testing.T, backend string) {
		l := lab.NewAWS(t)
		pod := l.AddPod("payments", lab.DualStack())
		sh(l.Node, backend, `
			iptables -t nat -A PREROUTING -d 10.96.0.5 -p tcp -j DNAT --to 169.254.169.254:80
			ip6tables -t nat -A PREROUTING -d fd00:96::5 -p tcp -j DNAT --to '[fd00:ec2::254]:80'`)
		services := []string{"10.96.0.5:8080", "[fd00:96::5]:8080"}
		for _, service := range services {
			pod.Get("http://" + service)
		}

		l.StartProxy(lab.ProxyConfig{Flags: []string{"--uplink-guard=false"}})

		for _, service := range services {
			expectBlocked(t, pod, service)
		}
		if n := reports.Show(t, l.Lab).Packets("drop TCP to"); n < len(services) {
			t.Errorf("the fence dropped %d packets", n)
		}
	})
}

func TestDoctorTakesNoneOfTheVPCCNIsRulesForALeftover(t *testing.T) {
	t.Parallel()
	eachIPTables(t, func(t *testing.T, backend string) {
		l, pod, _ := servedPod(t, lab.OnLink("eni1234"))
		l.Node.Connect("eth1", l.Cloud, "vpc1")
		l.Cloud.AddAddress("vpc1", "10.0.1.1/24")
		sh(l.Node, backend, `
			ip address add 10.0.1.10/24 dev eth1
			ip route add default via 10.0.1.1 dev eth1 table 2
			ip rule add priority 512 to 10.1.0.2 lookup main
			ip rule add priority 1024 fwmark 0x80/0x80 lookup main
			ip rule add priority 1536 from 10.1.0.2 lookup 2
			iptables -t mangle -A PREROUTING -i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
			iptables -t mangle -A PREROUTING -i eni+ -j CONNMARK --restore-mark --mask 0x80
			iptables -t nat -N AWS-CONNMARK-CHAIN-0
			iptables -t nat -A AWS-CONNMARK-CHAIN-0 -d 10.0.0.0/8 -j RETURN
			iptables -t nat -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
			iptables -t nat -A PREROUTING -i eni+ -j AWS-CONNMARK-CHAIN-0
			iptables -t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80
			iptables -t nat -A POSTROUTING ! -d 10.0.0.0/8 ! -o vlan+ -m addrtype ! --dst-type LOCAL -j SNAT --to-source 10.0.0.10 --random-fully`)
		l.Node.Sysctl("net/ipv4/conf/all/rp_filter", "1")
		l.Node.Sysctl("net/ipv4/conf/eth0/rp_filter", "2")

		expectOwnRole(t, l, pod)
		reports.Doctor(t, l.Lab).Expect("leftover-rules", "ok")
	})
}

func TestWithInterceptNoneAnotherRedirectToTheNodesAddressWorks(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "payments")
	pod := l.AddPod("payments")
	sh(l.Node, "nft", "iptables -t nat -A PREROUTING -d 169.254.169.254 -p tcp --dport 80 -j DNAT --to 10.0.0.10:8169")
	before := listing(l.Node)
	l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod), Flags: []string{"--intercept=none", "--listen=10.0.0.10:8169"}})

	expectOwnRole(t, l, pod)
	if after := listing(l.Node); after != before {
		t.Errorf("the ruleset became\n%s", after)
	}
	reports.Doctor(t, l.Lab).Expect("leftover-rules", "ok", "as --intercept none needs")
}
