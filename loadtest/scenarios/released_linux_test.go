package scenarios

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/released"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

func TestAnUpgradeFromTheReleaseServesEveryRunningPodAndThereIsAWayBack(t *testing.T) {
	t.Parallel()
	for _, callers := range []string{"kubernetes", "static"} {
		t.Run(callers, func(t *testing.T) {
			t.Parallel()
			networkNeedsIPv6(t)
			k := newKubeLab(t)
			pods := []*lab.Pod{
				k.StartPod(runningPod("red", "red"), lab.DualStack()).Pod,
				k.StartPod(runningPod("blue", "blue"), lab.DualStack(), lab.Bridged()).Pod,
			}
			neverEntered := k.AddPod("never entered", lab.Unmounted())
			expectServed := func() {
				t.Helper()
				for _, pod := range pods {
					expectAtBoth(t, k.AWS, pod.Namespace, pod.Name)
				}
			}
			today := lab.ProxyConfig{Policy: kubePolicy, Flags: k.Flags}
			if callers == "static" {
				today = lab.ProxyConfig{Policy: lab.RolePolicy(pods...)}
			}
			release := today
			release.Binary = released.Binary(t)
			untouched := nodeNetwork(t, k.Lab)
			old := k.StartProxy(release)
			expectServed()

			// Some of these requests may fail. None may reach the real service.
			request := traffic.Request{Path: lab.InstanceIDPath, Close: true}
			stop := inBackground(t, slices.Concat(traffic.From(pods[0], 2, request), traffic.From(pods[1], 2, request)), 400)
			stopKnocking := knock(t, neverEntered)
			proxy := k.StartProxy(today)
			expectServed()
			old.Stop()
			expectServed()
			stop()
			stopKnocking()
			expectOnlyTheNodeCalled(t, &k.IMDS.Service)

			k.CLI("intercept", "show").MustOutput() // which fails if the tables hold anything of the release's
			if now := nodeNetwork(t, k.Lab); !slices.Equal(now, untouched) {
				t.Errorf("the release left something behind. The node had\n%q\nand has\n%q", untouched, now)
			}

			// The release could not serve a pod that was entered, so it must not take over.
			refused := k.LaunchProxy(release)
			refused.WaitLog("cannot hand over")
			expectServed()
			refused.Stop()

			remover := k.CLI("uninstall", "--stay", "--instance=remover")
			k.must(remover.Start())
			lab.Eventually(t, func() error { return k.CLI("ready", "--instance=remover").Run() })
			k.StartProxy(release)
			proxy.Stop()
			k.must(remover.Process.Signal(syscall.SIGTERM))
			k.must(remover.Wait())
			expectServed()
		})
	}
}

// knock has a pod start a request every few milliseconds, without waiting for those that are dropped.
func knock(t *testing.T, pod *lab.Pod) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var knocking sync.WaitGroup
	knocking.Go(func() {
		for ctx.Err() == nil {
			once, done := context.WithTimeout(ctx, 5*time.Millisecond)
			_, _ = pod.Try(once, http.MethodGet, lab.InstanceIDPath)
			<-once.Done()
			done()
		}
	})
	return func() {
		cancel()
		knocking.Wait()
	}
}
