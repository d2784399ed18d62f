package scenarios

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

const (
	podRepairsMetric = "imds_proxy_pod_rule_repairs_total"
	podRepairedLine  = "repaired a pod's rules"
)

func TestWhateverAPodDoesToItsRulesIsRepaired(t *testing.T) {
	t.Parallel()
	eachHook := func(change func(*nftables.Conn, *nftables.Chain)) func(*testing.T, *lab.Pod) {
		return func(t *testing.T, pod *lab.Pod) {
			pod.EditRules(func(c *nftables.Conn) {
				for _, chain := range proxyHooks(t, pod.Namespace) {
					change(c, chain)
				}
			})
		}
	}
	for name, damage := range map[string]func(*testing.T, *lab.Pod){
		"it flushes the ruleset": func(_ *testing.T, pod *lab.Pod) { pod.EditRules((*nftables.Conn).FlushRuleset) },
		"it empties the chains":  eachHook((*nftables.Conn).FlushChain),
		"it puts a rule before ours": eachHook(func(c *nftables.Conn, chain *nftables.Chain) {
			c.InsertRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}})
		}),
		"it deletes the routing rules": func(t *testing.T, pod *lab.Pod) {
			for _, rule := range proxyRoutingRules(t, pod.Namespace) {
				networkMust(t, pod.Netlink.RuleDel(&rule))
			}
		},
		"it deletes the routes": func(t *testing.T, pod *lab.Pod) {
			for _, route := range proxyRoutes(t, pod.Namespace) {
				networkMust(t, pod.Netlink.RouteDel(&route))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			networkNeedsIPv6(t)
			l, pod, proxy := servedPod(t)
			for range 2 {
				damage(t, pod)
				awaitAtBoth(t, l, pod.Namespace, pod.Name)
			}
			awaitMetric(t, proxy, 2, podRepairsMetric)
			proxy.WaitLog(podRepairedLine)
			expectOnlyTheNodeCalled(t, &l.IMDS.Service)
		})
	}
}

// The kernel drops IPv6's route each time.
func TestAPodIsServedAgainAfterLoopbackOrIPv6WasOff(t *testing.T) {
	t.Parallel()
	networkNeedsIPv6(t)
	l, pod, _ := servedPod(t)
	networkMust(t, pod.Netlink.LinkSetDown(pod.Link("lo")))
	networkMust(t, pod.Netlink.LinkSetUp(pod.Link("lo")))
	awaitAtBoth(t, l, pod.Namespace, pod.Name)

	pod.Sysctl("net/ipv6/conf/all/disable_ipv6", "1")
	pod.Sysctl("net/ipv6/conf/all/disable_ipv6", "0")
	awaitAtBoth(t, l, pod.Namespace, pod.Name)
}

func TestAPodsOwnRulesAreKeptAndAreNoReasonForARepair(t *testing.T) {
	t.Parallel()
	l, pod, proxy := servedPod(t)
	other := l.AddPod("other")
	addMesh(pod)
	pod.AddRoute("eth0", "198.51.100.0/24", "")

	// By the end of two later repairs elsewhere, the proxy has looked at this pod too.
	for repairs := 1.0; repairs <= 2; repairs++ {
		other.EditRules((*nftables.Conn).FlushRuleset)
		awaitMetric(t, proxy, repairs, podRepairsMetric)
	}

	expectAtBoth(t, l, pod.Namespace, pod.Name)
	if _, err := pod.Nftables().ListTableOfFamily("own", nftables.TableFamilyINet); err != nil || proxy.Metric(podRepairsMetric) != 2 {
		t.Errorf("there were %v repairs, and the pod's table gives %v", proxy.Metric(podRepairsMetric), err)
	}
}

func TestAPodThatKeepsFlushingItsRulesCostsItsNeighboursNothing(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	vandal, busy := k.StartPod(kubePod("red", "vandal")), k.StartPod(kubePod("blue", "blue"))
	stop := keepBusy(t, busy.Pod, 200)

	began := time.Now()
	ctx, cancel := context.WithCancel(t.Context())
	var flushing sync.WaitGroup
	defer flushing.Wait()
	defer cancel()
	flushing.Go(func() {
		conn, err := nftables.New(nftables.WithNetNSFd(vandal.FD()), nftables.AsLasting())
		for ; err == nil && ctx.Err() == nil; time.Sleep(time.Millisecond) {
			conn.FlushRuleset()
			err = conn.Flush()
		}
		if err != nil {
			t.Error(err)
			return
		}
		_ = conn.CloseLasting()
	})
	// A new namespace gets a few quick repairs, for the runtime's sake. These are past those.
	const quickRepairs = 9
	awaitMetric(t, k.proxy, quickRepairs, podRepairsMetric)

	newcomer := k.StartPod(kubePod("blue", "newcomer"))
	expectAtBoth(t, k.AWS, newcomer.Namespace, "blue")
	newcomer.EditRules((*nftables.Conn).FlushRuleset)
	awaitAtBoth(t, k.AWS, newcomer.Namespace, "blue")
	stop()

	// The pod does not set the pace of the repairs, or of the log.
	repairs, lines := k.proxy.Metric(podRepairsMetric), strings.Count(k.proxy.Log(), podRepairedLine)
	if took := time.Since(began); repairs > quickRepairs+2+3*took.Seconds() || lines > 2+int(took.Minutes()) {
		t.Errorf("in %v there were %v repairs and %d lines", took, repairs, lines)
	}
	cancel()
	flushing.Wait()
	awaitAtBoth(t, k.AWS, vandal.Namespace, "red")
}
