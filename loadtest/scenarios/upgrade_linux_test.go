package scenarios

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

func unlimited() lab.ProxyConfig { return lab.ProxyConfig{Flags: []string{"--pod-rate-limit=0"}} }

// expectOnlyTheNodeCalled fails the test if a pod's request reached the real service.
func expectOnlyTheNodeCalled(t *testing.T, service *emulator.Service) {
	t.Helper()
	for _, call := range service.Calls() {
		if host, _, _ := net.SplitHostPort(call.Remote); host != lab.NodeIPv4 {
			t.Fatalf("%s reached the metadata service with %s", call.Remote, call.URI)
		}
	}
}

// The ways to lose a request here are so narrow that twenty handovers hide them.
func TestHundredsOfUpgradesUnderLoadFailNoRequest(t *testing.T) {
	t.Parallel()
	handovers := 200
	if testing.Short() {
		handovers = 10
	}
	l, pod, old := servedPod(t, unlimited().Flags...)
	stop := keepBusy(t, pod, 2000)

	for range handovers {
		successor := l.StartProxy(unlimited())
		old.Stop()
		l.Node.Read(lab.AdminURL + "/readyz")
		old = successor
	}

	stop()
	expectOnlyTheNodeCalled(t, &l.IMDS.Service)
}

func TestAConnectionThatIsIdleDuringAnUpgradeIsAnsweredOnceMoreAndToldToClose(t *testing.T) {
	t.Parallel()
	l, pod, old := servedPod(t)
	conn, request := pod.Dial(lab.MetadataIPv4+":80"), credentialsRequest(pod).Wire()
	_, _ = conn.Write(request)
	if reply, err := replyOn(conn); reply.Status != http.StatusOK {
		t.Fatalf("got %v, %v", reply, err)
	}

	l.StartProxy(lab.ProxyConfig{})
	old.Signal(syscall.SIGTERM)
	old.WaitLog("draining")

	_, _ = conn.Write(request)
	if rest, err := io.ReadAll(conn); !strings.HasPrefix(string(rest), "HTTP/1.1 200") || !strings.Contains(string(rest), "Connection: close") {
		t.Errorf("the connection ended with %q, %v", rest, err)
	}
}

func TestOnKubernetesASuccessorTakesOverOnlyWhenItKnowsThePodsAndHoldsTheirCredentials(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "payments")
	cluster := kubeapi.Attach(t, l.Lab, apiserver.New())
	pod := cluster.StartPod(apiserver.Pod{Namespace: "shop", Name: "payments"}).Pod
	l.SetPolicy(lab.Policy("  - {name: shop, match: {namespaces: [shop]}, aws: {role: payments}}\n"))
	config := lab.ProxyConfig{Flags: cluster.Flags}
	old := l.StartProxy(config)
	stop := keepBusy(t, pod, 500)
	for range 20 {
		successor := l.StartProxy(config)
		old.Stop()
		old = successor
	}

	// A successor that did not wait for these would have to refuse the pod.
	l.STS.Inject(emulator.Fault{Delay: 1500 * time.Millisecond})
	cluster.Fail("pods", http.StatusServiceUnavailable)
	cluster.ResetRequests()
	successor := l.LaunchProxy(config)
	lab.Eventually(t, func() error {
		if len(cluster.Requests("", "pods")) < 2 {
			return errors.New("the successor has not asked for the pods again")
		}
		return nil
	})
	if successor.CheckReady() == nil {
		t.Error("the successor is ready without the pods")
	}
	cluster.Heal()
	successor.WaitReady()
	old.Stop()

	l.RoleOf(pod)
	stop()
}

func TestASuccessorThatCannotStartLeavesTheOldProxyServing(t *testing.T) {
	t.Parallel()
	l, pod, old := servedPod(t)
	stop := keepBusy(t, pod, 300)

	successor := l.LaunchProxy(lab.ProxyConfig{Flags: []string{"--policy=" + l.WriteFile("bad.yaml", misspelt(pod))}})

	if successor.Wait() == 0 {
		t.Error("the successor reported no failure")
	}
	old.WaitReady()
	l.RoleOf(pod)
	stop()
}

func TestASuccessorThatNeverBecomesReadyLeavesTheOldProxyServing(t *testing.T) {
	t.Parallel()
	l, pod, old := servedPod(t)
	stop := keepBusy(t, pod, 300)
	broken := emulator.NewAWS(emulator.AWSConfig{})
	broken.Inject(emulator.Fault{Down: true})
	l.Cloud.Serve(lab.GatewayIPv4+":81", broken)

	successor := l.LaunchProxy(lab.ProxyConfig{Flags: []string{"--upstream=http://" + lab.GatewayIPv4 + ":81"}})
	lab.Eventually(t, func() error {
		if broken.Count("") < 3 {
			return errors.New("the successor has not tried its upstream")
		}
		return nil
	})

	if successor.CheckReady() == nil {
		t.Error("the old proxy answered the successor's probe")
	}
	if err := old.CheckReady(); err != nil {
		t.Error(err)
	}
	successor.Stop()
	l.RoleOf(pod)
	stop()
}

// A successor that had taken over takes its listeners with it, so pods are refused until the old proxy has opened its own again.
func TestTheOldProxyCarriesOnWheneverItsSuccessorIsKilled(t *testing.T) {
	t.Parallel()
	l, pod, old := servedPod(t)
	token := pod.TokenHeader()
	began := time.Now()
	successor := l.StartProxy(lab.ProxyConfig{})
	startUp := time.Since(began)

	moments := rand.New(rand.NewPCG(1, 1))
	for range 25 {
		successor.Kill()
		lab.Eventually(t, func() error {
			reply, err := pod.Try(t.Context(), http.MethodGet, lab.RolesPath+pod.Name, token)
			if reply.Status != http.StatusOK && !errors.Is(err, syscall.ECONNREFUSED) {
				t.Fatalf("the pod got %v, %v", reply, err)
			}
			return err
		})
		l.Node.Read(lab.AdminURL + "/healthz")
		successor = l.LaunchProxy(lab.ProxyConfig{})
		time.Sleep(time.Duration(moments.Int64N(int64(startUp))))
	}

	successor.WaitReady()
	old.Stop()
	pod.Read(lab.RolesPath+pod.Name, token)
}

func TestKillingTheOldProxyDuringAnUpgradeLeavesTheSuccessorServing(t *testing.T) {
	t.Parallel()
	l, pod, old := servedPod(t)
	token := pod.TokenHeader()
	began := time.Now()
	successor := l.StartProxy(lab.ProxyConfig{})
	startUp := time.Since(began)

	moments := rand.New(rand.NewPCG(2, 2))
	for i := range 20 {
		old.Signal([]syscall.Signal{syscall.SIGKILL, syscall.SIGTERM}[i%2])
		successor.WaitReady()
		pod.Read(lab.RolesPath+pod.Name, token)
		old, successor = successor, l.LaunchProxy(lab.ProxyConfig{})
		time.Sleep(time.Duration(moments.Int64N(int64(startUp))))
	}
}

func TestNewPodsFirstRequestsSucceedAllThroughAnUpgradeThatCallsNoCloud(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	k.wantRole(k.StartPod(runningPod("red", "first")).Pod, "red")
	calls, pods := k.STS.Count(""), 0
	startAndAsk := func() {
		pods++
		pod := k.StartPod(kubePod("red", fmt.Sprint("pod-", pods)))
		expectAtBoth(t, k.AWS, pod.Namespace, "red")
		pod.Abandon()
	}

	for range 10 {
		old := k.proxy
		k.proxy = k.LaunchProxy(lab.ProxyConfig{Flags: k.Flags})
		lab.Eventually(t, func() error {
			if startAndAsk(); !strings.Contains(old.Log(), "handed over") {
				return errors.New("the old proxy has not handed over")
			}
			return nil
		})
		startAndAsk()
		old.Stop()
		startAndAsk()
	}

	if made := k.STS.Count("") - calls; made > 0 {
		t.Errorf("STS got %d calls", made)
	}
}

// One message of a Unix socket carries at most 253 descriptors.
func TestAnUpgradeOfHundredsOfPodsFailsNoRequest(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	var pods []*lab.Pod
	for i := range 260 {
		pods = append(pods, k.StartPod(runningPod("red", fmt.Sprint("pod-", i))).Pod)
	}
	old := k.start().proxy
	var clients []traffic.Client
	for _, pod := range pods {
		request := traffic.Request{Path: lab.RolesPath + "red", Headers: []string{pod.TokenHeader()}, Want: "SecretAccessKey", Close: true}
		clients = append(clients, traffic.From(pod, 1, request)...)
	}
	stop := inBackground(t, clients, 1000)

	k.start()
	old.Stop()

	if result := stop(); result.Failed+result.Limited > 0 {
		t.Errorf("%d requests failed and %d were limited; the first: %v", result.Failed, result.Limited, result.Err)
	}
	for _, pod := range pods {
		k.wantRole(pod, "red")
	}
}

func TestASuccessorThatFindsRunningPodsAndCanServeNoneDoesNotTakeOver(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--netns-dir", "--cni-cache-dir"} {
		t.Run("a wrong "+flag, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t)
			pod := k.StartPod(runningPod("red", "red"))
			old := k.start().proxy
			stop := keepBusy(t, pod.Pod, 200)
			wrong := lab.ProxyConfig{Flags: append(k.Flags, flag+"="+t.TempDir())}
			expectUnready := func(proxy *lab.Proxy) {
				t.Helper()
				proxy.WaitLog(flag)
				time.Sleep(time.Second) // several times what taking over takes
				if proxy.CheckReady() == nil {
					t.Fatalf("%s is ready", proxy.Instance)
				}
			}

			successor := k.LaunchProxy(wrong)
			expectUnready(successor)
			k.must(old.CheckReady())
			successor.Stop()
			stop()

			// With no predecessor it is unready too, until no such pod is left.
			old.Stop()
			alone := k.LaunchProxy(wrong)
			expectUnready(alone)
			k.DeletePod(pod.Object)
			alone.WaitReady()
		})
	}
}

func TestASuccessorGetsTheSnapshotOfAnOldProxyThatWasPausedAsItStarted(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	pod := k.StartPod(runningPod("red", "api")).Pod
	old := k.start().proxy
	k.wantRole(pod, "red")
	k.STS.Inject(emulator.Fault{Down: true})

	old.Pause()
	successor := k.LaunchProxy(lab.ProxyConfig{Flags: k.Flags})
	successor.WaitLog("cannot fetch a credential") // it has stopped waiting for the snapshot
	old.Signal(syscall.SIGCONT)
	// A rollout may stop the old proxy long before the successor has given up on STS.
	for end := time.Now().Add(5 * time.Second); time.Now().Before(end) && !strings.Contains(old.Log(), "handed over"); {
		time.Sleep(10 * time.Millisecond)
	}
	old.Stop()

	successor.WaitReady()
	k.wantRole(pod, "red")
}
