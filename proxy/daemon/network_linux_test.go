package daemon

import (
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
)

func TestOnlyAPodWithoutANamespaceIsAReasonToPoll(t *testing.T) {
	api := apiserver.New()
	api.PutPod(apiserver.Pod{Name: "app"})
	api.PutPod(apiserver.Pod{Name: "host", HostNetwork: true})
	d := newOnNode(t, api, t.TempDir(), Config{})
	followPods(t, d)
	if !d.pods.Synced.AwaitFor(t.Context(), 20*time.Second) {
		t.Fatal(d.readiness().Waiting)
	}
	uid, since := d.pods.Pods()[0].UID, time.Now()

	for name, tc := range map[string]struct {
		last review
		want bool
	}{
		"a namespace that is no pod's":       {review{seen: map[string]bool{uid: true}, unmatched: map[string]time.Time{"namespace": since}}, false},
		"a namespace that may be the pod's":  {review{unmatched: map[string]time.Time{"namespace": since}}, true},
		"a pod that has lost its namespace":  {review{seen: map[string]bool{uid: true}, unmatched: map[string]time.Time{uid: since}}, true},
		"a pod that waits for its namespace": {review{}, false},
	} {
		if got := d.awaitsRecord(tc.last); got != tc.want {
			t.Errorf("%s: polls %v, want %v", name, got, tc.want)
		}
	}
}
