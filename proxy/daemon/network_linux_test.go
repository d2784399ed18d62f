package daemon

import (
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
)

func TestARunningPodWithoutANamespaceIsReportedOnlyAfterItsDeadline(t *testing.T) {
	api := apiserver.New()
	uid := api.PutPod(apiserver.Pod{Name: "app", IPs: []string{"192.0.2.1"}}).UID
	api.PutPod(apiserver.Pod{Name: "host", IPs: []string{"192.0.2.2"}, HostNetwork: true})
	d := newOnNode(t, api, t.TempDir(), Config{})
	followPods(t, d)
	if !d.pods.Synced.AwaitFor(t.Context(), 20*time.Second) {
		t.Fatal(d.readiness().Waiting)
	}

	for name, tc := range map[string]struct {
		before   map[string]time.Time
		timeLeft time.Duration
		unserved int
	}{
		"a pod that is starting":            {timeLeft: startingTimeout},
		"a pod that has lost its namespace": {before: map[string]time.Time{uid: {}}, timeLeft: endingTimeout},
		"a pod whose deadline has passed":   {before: map[string]time.Time{uid: time.Now().Add(-time.Hour)}, timeLeft: -time.Hour, unserved: 1},
	} {
		deadlines, lacksRecord := d.reportUnserved(nil, tc.before)
		timeLeft, unserved := time.Until(deadlines[uid]), d.network.status().Unserved
		if !lacksRecord || len(deadlines) != 1 || (timeLeft-tc.timeLeft).Abs() > 4*time.Second || len(unserved) != tc.unserved {
			t.Errorf("%s: polls %v, with the deadlines %v, and reports %v", name, lacksRecord, deadlines, unserved)
		}
	}
}
