package kube

import (
	"testing"
	"testing/synctest"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const roleKey = "iam.amazonaws.com/role"

func role(name string) map[string]string { return map[string]string{roleKey: name} }

// rig is a Store and an API server on fake time.
type rig struct {
	*Store
	t   *testing.T
	api *apiserver.Server
}

// withRig calls prepare, if given, before the Store starts.
func withRig(t *testing.T, prepare func(*rig), test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, api: apiserver.New()}
		r.Store = NewStore(clientOf(t, r.api), true)
		if prepare != nil {
			prepare(r)
		}
		go r.Run(t.Context())
		synctest.Wait()
		test(t, r)
	})
}

// wantPod lets the watches catch up, but lets no time pass.
func (r *rig) wantPod(want apiserver.Pod) *policy.Pod {
	r.t.Helper()
	synctest.Wait()
	entry, _ := r.Find(want.Namespace, want.Name, want.UID)
	if entry.Pod == nil {
		r.t.Fatalf("%s is not known: %v", want.Name, entry.Missing)
	}
	return entry.Pod
}

func (r *rig) synced() bool {
	synctest.Wait()
	return r.Synced.Reached()
}
