package daemon

import (
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
)

// Finding the warnings of a large policy takes seconds.
func TestThePolicysWarningsHoldUpNeitherTheFenceNorStatus(t *testing.T) {
	file := filepath.Join(t.TempDir(), "policy.yaml")
	must(t, os.WriteFile(file, []byte("version: 1\nrules: [{name: wide, match: {cidrs: [192.0.2.1]}, aws: {via: node}}]"), 0o600))
	var d *Daemon
	warnings := 0
	observed, _ := observer.New(zap.WarnLevel)
	log := zap.New(observed, zap.Hooks(func(entry zapcore.Entry) error {
		switch {
		case entry.Message != "policy warning":
			return nil
		case d == nil:
			t.Error("New looked for warnings, and the fence is installed only after New")
		case !d.policy.mu.TryLock():
			t.Error("status and the metrics wait for the warnings")
		default:
			d.policy.mu.Unlock()
		}
		warnings++
		return nil
	}))
	d, err := New(Config{PolicyFile: file, Logger: log})
	must(t, err)
	must(t, d.assemble())
	if status := d.policy.status(); warnings == 0 || status.Rules != 1 || status.Source != file {
		t.Errorf("after %d warnings, the policy is %+v", warnings, status)
	}
}
