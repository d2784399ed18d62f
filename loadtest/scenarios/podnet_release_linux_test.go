package scenarios

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// awaitFreed waits until the kernel has freed the namespaces of abandoned pods,
// which takes their links off the node.
func awaitFreed(t *testing.T, l *lab.Lab, pods ...*lab.Pod) {
	t.Helper()
	for _, pod := range pods {
		lab.Eventually(t, func() error {
			if _, err := l.Node.Netlink.LinkByName(pod.HostLink); err == nil {
				return fmt.Errorf("something still holds the namespace of %s", pod.Name)
			}
			return nil
		})
	}
}

func TestANamespaceIsLetGoWhenItsMountHasGone(t *testing.T) {
	t.Parallel()
	for name, upgrades := range map[string]int{"by a serving proxy": 0, "also by those that stand by": 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l, pod, _ := servedPod(t)
			conn := pod.Dial(lab.MetadataIPv4 + ":80")
			_, _ = conn.Write(credentialsRequest(pod).Wire())
			_, err := replyOn(conn)
			networkMust(t, err)
			for range upgrades {
				l.StartProxy(lab.ProxyConfig{})
				expectAtBoth(t, l, pod.Namespace, pod.Name)
			}

			pod.Abandon()

			_ = conn.SetReadDeadline(time.Now().Add(lab.Patience))
			if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Error("the proxy keeps an idle connection open in the namespace")
			}
			conn.Close()
			awaitFreed(t, l.Lab, pod)
		})
	}
}

func TestRemovalCleansEveryPodWithNoProxyRecordOrAPIServer(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"uninstall", "intercept remove"} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t).startNested()
			nesting, plain := k.StartPod(kubePod("red", "nesting")), k.StartPod(kubePod("blue", "plain"), lab.InUserNamespace())
			halfEntered, unknown := k.StartPod(kubePod("blue", "half")), k.AddPod("unknown")
			awaitAtBoth(t, k.AWS, nest(t, nesting.Pod), "red")
			k.proxy.Kill()
			halfEntered.EditRules((*nftables.Conn).FlushRuleset)
			k.GoDown()
			k.must(errors.Join(os.RemoveAll(k.CNICacheDir), os.RemoveAll(k.StateDir)))

			for range 2 {
				k.CLI(strings.Fields(command)...).MustOutput()
			}

			for _, pod := range []*lab.Pod{nesting.Pod, plain.Pod, halfEntered.Pod, unknown} {
				if traces := proxyTraces(t, pod.Namespace); len(traces) > 0 {
					t.Errorf("%s still has %v", pod.Name, traces)
				}
				k.IMDS.ResetCalls()
				if pod.Get(lab.InstanceIDPath); k.IMDS.Count("instance-id") != 1 {
					t.Errorf("%s does not reach the real service", pod.Name)
				}
			}
			if _, err := nesting.Nftables().ListTableOfFamily("own", nftables.TableFamilyINet); err != nil {
				t.Errorf("the pod's own table: %v", err)
			}
		})
	}
}

func TestAfterAnUninstallARunningProxyNeitherRepairsPodsNorEntersNewOnes(t *testing.T) {
	t.Parallel()
	l := lab.NewAzure(t, "web")
	pod := l.AddPod("web")
	l.StartProxy(lab.ProxyConfig{Policy: lab.IdentityPolicy(pod)})

	l.CLI("uninstall").MustOutput()

	later := l.AddPod("later")
	time.Sleep(1200 * time.Millisecond) // a repair would come within a second
	for _, pod := range []*lab.Pod{pod, later} {
		if traces := proxyTraces(t, pod.Namespace); len(traces) > 0 || l.ClientIDOf(pod) != emulator.AzureNodeClientID {
			t.Errorf("%s does not reach the real service, and has %v", pod.Name, traces)
		}
	}
}

// holdings is what a process holds that could grow with the pods that it has seen.
type holdings struct{ descriptors, goroutines, heap, state int }

func holdingsOf(t *testing.T, l *lab.Lab, proxy *lab.Proxy) holdings {
	t.Helper()
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", proxy.PID()))
	networkMust(t, err)
	callers, _ := os.ReadFile(filepath.Join(l.StateDir, "callers.json"))
	page := proxy.Metrics()
	return holdings{
		descriptors: len(descriptors), state: len(callers), goroutines: int(lab.SumMetric(t, page, "go_goroutines")),
		// The collector's next goal is a fixed share above what was live at its last run.
		heap: int(lab.SumMetric(t, page, "go_memstats_next_gc_bytes")),
	}
}

func TestAfterAThousandPodsTheProxyHoldsNoMoreThanAfterTen(t *testing.T) {
	t.Parallel()
	batches := 100
	if testing.Short() {
		batches = 10
	}
	for _, callers := range []string{"kubernetes", "static"} {
		t.Run(callers, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t)
			config := lab.ProxyConfig{Policy: kubePolicy, Flags: k.Flags, Env: []string{"GOGC=25"}}
			if callers == "static" {
				config.Policy, config.Flags = lab.Policy("  - {name: all, match: {cidrs: [10.1.0.0/16]}, aws: {role: red}}\n"), nil
			}
			k.proxy = k.StartProxy(config)
			var gone []*lab.Pod
			comeAndGo := func() {
				var pods []*kubeapi.Pod
				for i := range 10 {
					pods = append(pods, k.StartPod(runningPod("red", fmt.Sprint("pod-", len(gone)+i))))
				}
				for _, pod := range pods {
					clientsIn(t, k.AWS, pod.Namespace)[0].expect("red")
					pod.Abandon()
					k.must(os.Remove(pod.Record))
					k.DeletePod(pod.Object)
					gone = append(gone, pod.Pod)
				}
			}
			settle := func() {
				awaitFreed(t, k.Lab, gone...)
				k.awaitMetric(0, enteredMetric)
			}

			comeAndGo()
			settle()
			before := holdingsOf(t, k.Lab, k.proxy)
			for range batches - 1 {
				comeAndGo()
			}
			settle()

			// The slack is far less than each pod would leave behind. The state file may still list the last few.
			lab.Eventually(t, func() error {
				after := holdingsOf(t, k.Lab, k.proxy)
				if after.descriptors > before.descriptors+2 || after.goroutines > before.goroutines+5 ||
					after.heap > before.heap+512<<10 || after.state > before.state+4<<10 {
					return fmt.Errorf("after 10 pods it held %+v, and after %d it holds %+v", before, len(gone), after)
				}
				t.Logf("after 10 pods it held %+v, and after %d it holds %+v", before, len(gone), after)
				return nil
			})
		})
	}
}
