package scenarios

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

const (
	enteredMetric  = "imds_proxy_namespaces_entered"
	unservedMetric = "imds_proxy_pods_unserved"
)

// runningPod is a pod whose status says that it runs.
func runningPod(namespace, name string) apiserver.Pod {
	return apiserver.Pod{Namespace: namespace, Name: name, Phase: "Running"}
}

// proxyTraces lists the tables, routing rules and routes of the proxy's in a namespace.
func proxyTraces(t *testing.T, n *lab.Namespace) (traces []string) {
	t.Helper()
	tables, err := n.Nftables().ListTables()
	networkMust(t, err)
	for _, table := range tables {
		if table.Name == lab.TableName {
			traces = append(traces, fmt.Sprint("a table of family ", table.Family))
		}
	}
	for _, rule := range proxyRoutingRules(t, n) {
		traces = append(traces, rule.String())
	}
	for _, route := range proxyRoutes(t, n) {
		traces = append(traces, route.String())
	}
	return traces
}

func proxyRoutingRules(t *testing.T, n *lab.Namespace) []netlink.Rule {
	t.Helper()
	rules, err := n.Netlink.RuleListFiltered(netlink.FAMILY_ALL, &netlink.Rule{Table: lab.RouteTable}, netlink.RT_FILTER_TABLE)
	networkMust(t, err)
	return rules
}

func proxyRoutes(t *testing.T, n *lab.Namespace) []netlink.Route {
	t.Helper()
	routes, err := n.Netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: lab.RouteTable}, netlink.RT_FILTER_TABLE)
	networkMust(t, err)
	return routes
}

// proxyHooks returns the proxy's chains that are on a hook in a namespace.
func proxyHooks(t *testing.T, n *lab.Namespace) []*nftables.Chain {
	t.Helper()
	chains, err := n.Nftables().ListChains()
	networkMust(t, err)
	return slices.DeleteFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name != lab.TableName || c.Hooknum == nil })
}

func TestPodsFromBeforeTheProxyAndAfterItAreServedOverIPv4AndIPv6(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	before := k.StartPod(runningPod("red", "before"), lab.DualStack())
	k.start()
	// The request never leaves the pod, so the pod needs no IPv6 address of its own.
	after := k.StartPod(kubePod("blue", "after"), lab.Bridged())

	expectAtBoth(t, k.AWS, before.Namespace, "red")
	expectAtBoth(t, k.AWS, after.Namespace, "blue")
	k.awaitMetric(2, enteredMetric)
	expectOnlyTheNodeCalled(t, &k.IMDS.Service)

	var shown struct{ Namespaces []string }
	k.must(json.Unmarshal([]byte(k.CLI("intercept", "show", "-o", "json").MustOutput()), &shown))
	if len(shown.Namespaces) != 2 || !slices.Contains(shown.Namespaces, before.NetnsPath) || !slices.Contains(shown.Namespaces, after.NetnsPath) {
		t.Errorf("intercept show lists %v", shown.Namespaces)
	}
}

func TestAPodWithIPv6TurnedOffIsServedOverIPv4(t *testing.T) {
	t.Parallel()
	networkNeedsIPv6(t)
	k := newKubeLab(t)
	pod := k.StartPod(runningPod("red", "api"))
	pod.Sysctl("net/ipv6/conf/all/disable_ipv6", "1")
	k.start().wantRole(pod.Pod, "red")
	k.awaitMetric(0, unservedMetric)
}

func TestARequestFromBeforeItsPodWasEnteredIsAnsweredWhenItIsSentAgain(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	pod := k.StartPod(kubePod("red", "early"), lab.Unmounted())
	if lab.HasIPv6() {
		pod.Sysctl("net/ipv6/conf/eth0/disable_ipv6", "1") // so that the request is all that the link sends
	}
	sent, outcome := pod.Link("eth0").Attrs().Statistics.TxPackets, make(chan string, 1)
	go func() {
		reply, err := pod.Try(t.Context(), http.MethodGet, lab.InstanceIDPath)
		outcome <- fmt.Sprint(reply.Body, err)
	}()
	lab.Eventually(t, func() error {
		if pod.Link("eth0").Attrs().Statistics.TxPackets == sent {
			return fmt.Errorf("%s has sent nothing yet", pod.Name)
		}
		return nil
	})

	pod.Mount()

	if got := <-outcome; got != emulator.AWSInstanceID+"<nil>" {
		t.Errorf("the request got %s", got)
	}
	expectOnlyTheNodeCalled(t, &k.IMDS.Service)
}

func TestANodeWithNoPodsAndNoFoldersIsReadyAndServesTheFirstPodOfEachFolder(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	k.must(os.Remove(k.NetnsDir))
	k.must(os.RemoveAll(k.CNICacheDir))
	second := filepath.Join(k.Dir, "docker", "netns")
	k.start("IMDS_PROXY_NETNS_DIR=" + k.NetnsDir + "," + second)

	k.wantRole(k.StartPod(kubePod("red", "first")).Pod, "red")

	pod := k.AddPod("second", lab.Unmounted())
	pod.NetnsPath = filepath.Join(second, filepath.Base(pod.NetnsPath))
	pod.Mount()
	k.wantRole(k.Adopt(k.PutPod(kubePod("blue", "second")), pod).Pod, "blue")
}

// Docker mounts the node's namespace there for --network host.
func TestOnlyPodsNamespacesThatAreMountedInTheFolderAreEntered(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	node := filepath.Join(k.NetnsDir, "default")
	k.Node.MountAt(node)
	k.WriteRecord(apiserver.Sandbox{Pod: k.PutPod(kubePod("red", "claims-the-node")), Netns: node})
	// A record that names a path outside the folder must not make the proxy open it.
	elsewhere := k.AddPod("elsewhere", lab.Unmounted())
	elsewhere.NetnsPath = filepath.Join(k.NetnsDir+"-not", "cni-1")
	elsewhere.Mount()
	k.Adopt(k.PutPod(kubePod("red", "elsewhere")), elsewhere)
	k.must(os.Symlink(elsewhere.NetnsPath, filepath.Join(k.NetnsDir, "cni-1")))
	k.WriteFile("netns/not-mounted-yet", "")

	k.start().wantRole(k.StartPod(kubePod("blue", "api")).Pod, "blue")

	k.awaitMetric(1, enteredMetric)
	if traces := proxyTraces(t, elsewhere.Namespace); len(traces) > 0 || len(proxyRoutingRules(t, k.Node)) > 0 {
		t.Errorf("the node was entered, or the pod outside the folder has %v", traces)
	}
	if role := k.Node.Read(lab.RolesPath, k.Node.TokenHeader()); role != emulator.AWSNodeRole {
		t.Errorf("the node got the role %s", role)
	}
}

func TestANamespaceThatIsMountedTwiceIsServedUntilBothMountsHaveGone(t *testing.T) {
	t.Parallel()
	l, pod, proxy := servedPod(t)
	first := pod.NetnsPath
	pod.NetnsPath += "-again"
	pod.Mount()
	l.AddPod("later") // by whose entry the second mount has been seen
	expectAtBoth(t, l, pod.Namespace, pod.Name)

	pod.NetnsPath = first
	pod.Unmount()
	l.AddPod("later still")
	expectAtBoth(t, l, pod.Namespace, pod.Name)
	if entered := proxy.Metric(enteredMetric); entered != 3 {
		t.Errorf("%v namespaces are entered", entered)
	}
}

func TestWhileTheProxyIsDownAnEnteredPodIsRefusedWithoutAWait(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			l, pod, proxy := servedPod(t)
			pod.Serve(":80", saying("the pod's own server"))
			proxy.Signal(signal)
			proxy.Wait()

			// A SYN that got no answer would be sent again only after a second.
			for _, client := range clientsIn(t, l, pod.Namespace) {
				networkMust(t, client.check(connectionRefused, 900*time.Millisecond))
			}

			l.StartProxy(lab.ProxyConfig{})
			expectAtBoth(t, l, pod.Namespace, pod.Name)
		})
	}
}

func TestAPodThatCannotBeServedIsNamedEverywhereAndHarmsNoOther(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(*kubeLab, *lab.Pod, apiserver.Pod) (mend func()){
		"it owns a table of our name": func(k *kubeLab, pod *lab.Pod, object apiserver.Pod) func() {
			k.Adopt(object, pod)
			release := pod.OwnTable(nftables.TableFamilyIPv4)
			pod.MountAt(pod.NetnsPath)
			return release
		},
		"its namespace is not mounted": func(k *kubeLab, pod *lab.Pod, object apiserver.Pod) func() {
			k.Adopt(object, pod)
			return pod.Mount
		},
		"it has no record": func(k *kubeLab, pod *lab.Pod, object apiserver.Pod) func() {
			pod.Mount()
			return func() { k.Adopt(object, pod) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t).start()
			k.StartPod(runningPod("blue", "healthy"))
			pod := k.AddPod("broken", lab.Unmounted())
			mend := spoil(k, pod, k.PutPod(runningPod("red", "broken")))

			k.wantRole(k.StartPod(runningPod("blue", "neighbour")).Pod, "blue")
			k.proxy.WaitLog("cannot serve a pod", "error", "broken", "reason")
			k.awaitEventOn("CloudIdentityUnavailable", "Pod", "")
			k.awaitMetric(1, unservedMetric)
			var status struct {
				Ready      bool
				PodNetwork struct {
					Unserved []struct{ Pod, Reason string }
				}
			}
			k.must(json.Unmarshal([]byte(k.CLI("status", "-o", "json").MustOutput()), &status))
			if unserved := status.PodNetwork.Unserved; !status.Ready || len(unserved) != 1 || unserved[0].Pod != "red/broken" || unserved[0].Reason == "" {
				t.Errorf("the status is %+v", status)
			}
			for _, event := range k.Events() {
				if event.InvolvedObject.Name != "broken" {
					t.Errorf("there is an Event on %s: %s", event.InvolvedObject.Name, event.Message)
				}
			}
			if lines := strings.Count(k.proxy.Log(), "cannot serve a pod"); lines > 2 {
				t.Errorf("it was logged %d times", lines)
			}

			mend()
			awaitAtBoth(t, k.AWS, pod.Namespace, "red")
			k.awaitMetric(0, unservedMetric)
			expectOnlyTheNodeCalled(t, &k.IMDS.Service)
		})
	}
}
