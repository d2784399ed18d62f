package scenarios

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/hostile"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	hostileMemory = 96 << 20
	// Rates are judged only after hostileRampUp, since a limit may allow a first burst.
	hostileRampUp = 4 * time.Second
	// In three stages, the hostile pods ask for more tokens than a cache holds.
	hostileStage  = 4 * time.Second
	newPodsAStage = 3
	hostileOutage = 2 * time.Second
)

var errOverALimit = errors.New("the proxy answered 429")

// No other scenario runs beside this one, whose two nodes take most of two cores.
func TestAHostileNamespaceHarmsNoOther(t *testing.T) {
	for _, home := range hostile.Homes() {
		t.Run(string(home), func(t *testing.T) {
			t.Parallel()
			n := hostile.NewNode(t, home, hostile.Forgers)
			quiet := n.StartQuietPod(0)
			// The pod asks for these again only in the outage, since use would keep them in the cache.
			had := []traffic.Request{hostile.AzureToken("had"), hostile.GoogleIDToken("had")}
			expectServed(t, "before the siege", quiet, had)
			usual := quietRequests(quiet, home)
			expectServed(t, "before the siege", quiet, usual)

			stopHostility, stopQuiet := besiege(t, n), keepAsking(t, quiet, usual)
			time.Sleep(hostileRampUp)
			began, logged := time.Now(), len(n.Proxy.Log())
			// The team's file grows last, or its prefetching could keep the forgers from reaching the clouds.
			for i, edit := range []func(){func() {}, n.ListResources, n.AddTemplates} {
				edit()
				ends := time.Now().Add(hostileStage)
				for j := 1; j <= newPodsAStage && time.Now().Before(ends); j++ {
					time.Sleep(hostileStage / (newPodsAStage + 1))
					pod := n.StartQuietPod(i*newPodsAStage + j)
					expectServed(t, "as a new pod", pod, quietRequests(pod, home))
				}
				time.Sleep(time.Until(ends))
			}
			expectFewRefusedCalls(t, n.Clouds, began)

			n.Clouds.Azure.Entra.Inject(emulator.Fault{Status: http.StatusServiceUnavailable})
			n.Clouds.Google.Inject(emulator.Fault{Status: http.StatusServiceUnavailable})
			time.Sleep(hostileOutage)
			expectServed(t, "in the outage", quiet, had)
			expectFewLines(t, n.Proxy.Log()[logged:], time.Since(began))
			stopQuiet()
			stopHostility()

			peak := n.Proxy.PeakMemory()
			t.Logf("the proxy grew to %d MiB, and ran for %v", peak>>20, lab.CPUTime(t, n.Proxy.PID()).Round(time.Millisecond))
			if limit := min(hostileMemory, chartMemoryLimit(t)); peak >= limit {
				t.Errorf("the proxy did not stay under %d MiB", limit>>20)
			}
			n.AwaitTemplates()
		})
	}
}

// besiege has the hostile namespace and the operator at work until the function that it returns is called.
func besiege(t *testing.T, n *hostile.Node) (stop func()) {
	streams := n.Streams()
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		tallies := hostile.Send(ctx, streams)
		t.Logf("the hostile pods got %+v", tallies)
		for _, name := range []string{"whoami", "cached tokens in turn", "replies of 1 MiB"} {
			if tally, sent := tallies[name]; sent && tally.Answered == 0 {
				t.Errorf("the requests for %s were never answered, so they prove nothing", name)
			}
		}
	})
	running.Go(func() {
		if err := n.Watch(ctx, (*lab.Cmd).Run); err != nil {
			t.Error(err)
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// quietRequests are for the pod's identity in each cloud, and for the home cloud's metadata.
func quietRequests(pod *lab.Pod, home providers.CloudName) []traffic.Request {
	metadata := traffic.Request{Path: hostile.RelayedPath, Want: hostile.RelayedPath}
	if home == providers.Azure {
		metadata = traffic.Request{Path: "/metadata/scheduledevents?api-version=2020-07-01", Headers: []string{lab.AzureHeader}, Want: "Events"}
	}
	role := traffic.Request{Path: lab.RolesPath + pod.Name, Want: "SecretAccessKey", Before: []traffic.Request{
		{Method: http.MethodPut, Path: lab.TokenPath, Headers: []string{lab.TokenTTL}, Yields: "X-aws-ec2-metadata-token"},
	}}
	return []traffic.Request{
		hostile.AzureToken("usual"), role, hostile.GoogleIDToken("usual"),
		{Path: lab.GoogleTokenPath, Headers: []string{lab.GoogleHeader}, Want: "access_token"},
		metadata, {Path: "/imds-proxy/whoami", Want: pod.Name},
	}
}

// expectServed sends each request once, with no retry.
func expectServed(t *testing.T, when string, pod *lab.Pod, requests []traffic.Request) {
	t.Helper()
	for _, request := range requests {
		if result := traffic.RunFor(0, traffic.From(pod, 1, request), 0); result.Answered != 1 {
			t.Errorf("%s, %s did not get %s: %v", when, pod.Name, request.Path, cmp.Or(result.Err, errOverALimit))
		}
	}
}

// keepAsking sends each request once a second, on a new connection. The function that it
// returns stops that, and fails the test unless every one was answered.
func keepAsking(t *testing.T, pod *lab.Pod, requests []traffic.Request) (stop func()) {
	var stops []func() traffic.Result
	for _, request := range requests {
		request.HangUp = true
		stops = append(stops, inBackground(t, traffic.From(pod, 1, request), 1))
	}
	return func() {
		t.Helper()
		for i, stop := range stops {
			result := stop()
			t.Logf("%s waited up to %v for %s", pod.Name, result.Latency(100).Round(time.Millisecond), requests[i].Path)
			if missed := result.Failed + result.Limited; missed > 0 {
				t.Errorf("%d of those %d requests failed: %v", missed, missed+result.Answered, cmp.Or(result.Err, errOverALimit))
			}
		}
	}
}

func expectFewRefusedCalls(t *testing.T, clouds *lab.Federation, since time.Time) {
	t.Helper()
	for _, c := range []struct {
		name, identity string
		calls          []emulator.Call
	}{
		{"Entra", lab.ClientID(hostile.MadeUp), clouds.Azure.Entra.Calls()},
		{"Google", hostile.MadeUp, clouds.Google.Calls()},
		{"STS", hostile.MadeUp, clouds.AWS.STS.Calls()},
	} {
		calls := slices.DeleteFunc(c.calls, func(call emulator.Call) bool { return !strings.Contains(call.Identity, c.identity) })
		if len(calls) == 0 {
			t.Errorf("%s was never asked for the made-up identity, so it proves nothing", c.name)
		}
		calls = slices.DeleteFunc(calls, func(call emulator.Call) bool { return call.Time.Before(since) })
		rate := float64(len(calls)) / time.Since(since).Seconds()
		if t.Logf("the made-up identity cost %.1f calls a second at %s", rate, c.name); rate >= 2 {
			t.Errorf("%s got two or more calls a second for an identity that it refuses", c.name)
		}
	}
}

// expectFewLines counts the lines that name no pod as one pod's, or a team could fill the log through those.
func expectFewLines(t *testing.T, log string, period time.Duration) {
	t.Helper()
	lines := map[string][]string{}
	for line := range strings.Lines(log) {
		var entry struct{ Pod, Caller string }
		_ = json.Unmarshal([]byte(line), &entry) // a line that is cut short names no pod
		pod := cmp.Or(entry.Pod, entry.Caller[strings.LastIndex(entry.Caller, "/")+1:])
		lines[pod] = append(lines[pod], line)
	}
	worst := ""
	for pod := range lines {
		if len(lines[pod]) > len(lines[worst]) {
			worst = pod
		}
	}
	rate := float64(len(lines[worst])) / period.Seconds()
	if t.Logf("the log has %.1f lines a second of the pod %q, and %d lines in all", rate, worst, strings.Count(log, "\n")); rate >= 2 {
		t.Errorf("the pod %q caused two or more log lines a second, such as:\n%s", worst, lines[worst][len(lines[worst])/2])
	}
}
