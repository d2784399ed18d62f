//go:build e2e

// Package kubeproxy shows that pods are served beside the real kube-proxy, in
// each mode that needs no special kernel.
package kubeproxy

import (
	"context"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeproxy"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
)

func TestMain(m *testing.M) {
	os.Exit(lab.Main(m, func() error { return node.UseTools("kube-proxy") }))
}

// site is a node with a routed and a bridged pod. At hop limit 2, a request
// that slipped past the proxy would be answered with the node's role.
type site struct {
	*lab.AWS
	t    *testing.T
	pods []*lab.Pod
	// outsider is never entered, so its requests meet the fence.
	outsider  *lab.Pod
	kubeProxy *kubeproxy.Node
}

func newSite(t *testing.T) *site {
	t.Parallel()
	l := lab.NewAWSWith(t, emulator.AWSConfig{HopLimit: 2}, emulator.STSConfig{Roles: []emulator.Role{{ARN: "routed"}, {ARN: "bridged"}}})
	return &site{
		AWS: l, t: t, pods: []*lab.Pod{l.AddPod("routed"), l.AddPod("bridged", lab.Bridged())},
		outsider: l.AddPod("outsider", lab.Unmounted()), kubeProxy: kubeproxy.On(t, l.Lab),
	}
}

// startProxy leaves out the uplink guard, which would hide a hole in the table.
func (s *site) startProxy() *lab.Proxy {
	return s.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(s.pods...), Flags: []string{"--uplink-guard=false"}})
}

// wantServed first has kube-proxy rewrite its rules.
func (s *site) wantServed() {
	s.t.Helper()
	s.kubeProxy.Resync()
	for _, pod := range s.pods {
		if role := s.RoleOf(pod); role != pod.Name {
			s.t.Errorf("%s got the role %s", pod.Name, role)
		}
		pod.Read("http://" + s.kubeProxy.ClusterIP())
	}
	ctx, cancel := context.WithTimeout(s.t.Context(), 200*time.Millisecond)
	defer cancel()
	if reply, err := s.outsider.Try(ctx, http.MethodGet, "/"); err == nil {
		s.t.Errorf("a pod that was not entered got %v", reply)
	}
}

// wantMode checks the mode that kube-proxy is in, and returns doctor's finding on it.
func (s *site) wantMode(mode string) kubeproxy.Finding {
	s.t.Helper()
	if running := s.kubeProxy.Mode(); running != mode {
		s.t.Fatalf("kube-proxy runs in %s mode, not %s", running, mode)
	}
	findings := s.kubeProxy.Doctor()
	if !strings.HasPrefix(findings["kube-proxy"].Summary, "it runs in "+mode+" mode") {
		s.t.Errorf("kube-proxy runs in %s mode, and doctor says %+v", mode, findings["kube-proxy"])
	}
	return findings["kube-proxy"]
}

// lists reports whether a tool's listing has kube-proxy's rules for its Service.
func (s *site) lists(tool string, args ...string) bool {
	return strings.Contains(s.Node.Command(tool, args...).MustOutput(), s.kubeProxy.ClusterIP())
}

func TestPodsAreServedBesideKubeProxyInIptablesMode(t *testing.T) {
	t.Parallel()
	for backend, other := range map[string]string{"legacy": "nft", "nft": "legacy"} {
		t.Run(backend, func(t *testing.T) {
			s := newSite(t)
			s.kubeProxy.Start(kubeproxy.Config{Mode: "iptables", Backend: backend})
			if !s.lists("iptables-"+backend+"-save") || s.lists("iptables-"+other+"-save") {
				t.Fatal("the two back ends do not list different rules")
			}
			s.startProxy()
			s.wantServed()
			if finding := s.wantMode("iptables"); finding.Result != "ok" || !strings.Contains(finding.Summary, backend+" back end") {
				t.Errorf("doctor says %+v", finding)
			}
			if shown := s.CLI("intercept", "show").MustOutput(); !strings.Contains(shown, lab.MetadataIPv4) {
				t.Errorf("intercept show does not find our rules:\n%s", shown)
			}
		})
	}
}

func TestPodsAreServedBesideKubeProxyInNftablesMode(t *testing.T) {
	s := newSite(t)
	s.kubeProxy.Start(kubeproxy.Config{Mode: "nftables", Backend: "nft"})
	if !s.lists("nft", "list", "table", "ip", "kube-proxy") {
		t.Fatal("kube-proxy has no table of its own")
	}
	s.startProxy()
	s.wantServed()
	if finding := s.wantMode("nftables"); finding.Result != "ok" {
		t.Errorf("doctor says %+v", finding)
	}
}

func TestDoctorNamesTheModeInForceWhenKubeProxysFlagAndFileDisagree(t *testing.T) {
	s := newSite(t)
	s.startProxy()
	s.kubeProxy.Start(kubeproxy.Config{Mode: "iptables", Backend: "legacy", Flags: []string{"--proxy-mode=ipvs"}})
	s.wantServed()
	if finding := s.wantMode("iptables"); finding.Result != "warning" || !strings.Contains(finding.Summary, "--proxy-mode=ipvs") {
		t.Errorf("doctor says %+v", finding)
	}
}

func TestNoRequestFailsWhileKubeProxySwitchesMode(t *testing.T) {
	s := newSite(t)
	proxy := s.startProxy()

	ctx, stop := context.WithCancel(t.Context())
	var asking sync.WaitGroup
	defer asking.Wait()
	defer stop()
	for _, pod := range s.pods {
		token := pod.TokenHeader()
		asking.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				if reply, err := pod.Try(ctx, http.MethodGet, lab.RolesPath, token); ctx.Err() == nil && reply.Body != pod.Name {
					t.Errorf("%s got %v, %v", pod.Name, reply, err)
					return
				}
			}
		})
	}
	for _, config := range []kubeproxy.Config{
		{Mode: "iptables", Backend: "legacy"}, {Mode: "nftables", Backend: "legacy"},
		{Mode: "iptables", Backend: "nft"}, {Mode: "nftables", Backend: "nft"},
	} {
		s.kubeProxy.Start(config)
		s.wantServed()
		s.wantMode(config.Mode)
	}
	if repairs := proxy.Metric("imds_proxy_intercept_repairs_total"); repairs != 0 {
		t.Errorf("kube-proxy's changes caused %v repairs of our tables", repairs)
	}
}
