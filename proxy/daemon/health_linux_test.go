package daemon

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"
)

func TestHealthFailsForAsLongAsAReloadIsStuck(t *testing.T) {
	file, pipe := filepath.Join(t.TempDir(), "policy.yaml"), filepath.Join(t.TempDir(), "pipe")
	replace := func() {
		must(t, os.WriteFile(file+".new", []byte("version: 1\nrules: []\n"), 0o600))
		must(t, os.Rename(file+".new", file))
	}
	replace()
	d, err := New(Config{PolicyFile: file, Logger: zap.NewNop()})
	must(t, err)
	must(t, d.assemble())
	d.health.Timeout = 100 * time.Millisecond
	await := func(what string, happened func() bool) {
		t.Helper()
		for end := time.Now().Add(30 * time.Second); !happened(); time.Sleep(5 * time.Millisecond) {
			if time.Now().After(end) {
				t.Fatal("never happened:", what)
			}
		}
	}
	answers := func(status int, body string) func() bool {
		return func() bool {
			w := httptest.NewRecorder()
			d.adminRoutes().ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/healthz", nil))
			return w.Code == status && w.Body.String() == body
		}
	}
	must(t, os.WriteFile(file, []byte("broken"), 0o600))
	go d.watchPolicy(t.Context())
	await("the file is watched", func() bool { return d.policy.status().Rejected != "" })

	// Opening a pipe that has no writer hangs, as a dead network file system would.
	must(t, syscall.Mkfifo(pipe, 0o600))
	must(t, os.Link(pipe, file+".new"))
	must(t, os.Rename(file+".new", file))
	await("health fails", answers(http.StatusServiceUnavailable, "stuck reloading the policy\n"))

	replace()
	must(t, os.WriteFile(pipe, nil, 0o600))
	await("health passes again", answers(http.StatusOK, "ok\n"))
}
