// Package released gives tests the released version's binary and chart, from
// git's history.
//
//	func TestMain(m *testing.M) { os.Exit(lab.Main(m, released.Prepare)) }
//
//	old := l.StartProxy(lab.ProxyConfig{Binary: released.Binary(t)})
package released

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// Commit is the released version.
const Commit = "3d6d454d4a57ad03bba88e7126a36e342dbf2f4c"

// DirVariable tells the tests in the lab where the release is. It is unset
// where git does not have the commit.
const DirVariable = "IMDS_LAB_RELEASED"

// Prepare builds the release into the user's cache, unless it is there or
// [DirVariable] is set. It runs outside the lab: pass it to [lab.Main].
func Prepare() error {
	if _, set := os.LookupEnv(DirVariable); set {
		return nil
	}
	root, err := lab.ModuleRoot()
	if err != nil {
		return err
	}
	if exec.Command("git", "-C", root, "cat-file", "-e", Commit).Run() != nil {
		return os.Unsetenv(DirVariable)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return err
	}
	dir := filepath.Join(cache, "imds-proxy", "released", Commit+"-"+runtime.GOARCH)
	if _, err := os.Stat(dir); err != nil {
		if err := build(root, dir); err != nil {
			return fmt.Errorf("build the released version: %w", err)
		}
	}
	return os.Setenv(DirVariable, dir)
}

// build renames its work into place, since several packages' tests may build at once.
func build(root, dir string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(dir), "building-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	archive := filepath.Join(work, "source.tar")
	for _, args := range [][]string{
		{"git", "-C", root, "archive", "--output", archive, Commit},
		{"tar", "-xf", archive},
		// With the image's settings, it shares the compiled dependencies of today's proxy.
		{"go", "build", "-trimpath", "-buildvcs=false", "-o", "imds-proxy", "./cmd/imds-proxy"},
		{"chmod", "755", "."},
	} {
		step := exec.Command(args[0], args[1:]...)
		step.Dir, step.Env = work, append(os.Environ(), "CGO_ENABLED=0")
		if out, err := step.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", args[0], err, out)
		}
	}
	if err := os.Rename(work, dir); !os.IsExist(err) {
		return err
	}
	return nil
}

// Dir holds the released source and binary after [Prepare]. It is empty where git lacks the commit.
func Dir() string { return os.Getenv(DirVariable) }

// Binary is the path of the released imds-proxy.
func Binary(t testing.TB) string {
	t.Helper()
	return path(t, "imds-proxy")
}

// Chart is the directory of the released chart.
func Chart(t testing.TB) string {
	t.Helper()
	return path(t, "deploy/helm/imds-proxy")
}

func path(t testing.TB, name string) string {
	t.Helper()
	dir := Dir()
	if dir == "" {
		lab.SkipOutsideCI(t, "git lacks the released commit "+Commit+" (run `git fetch --unshallow`), or TestMain does not call released.Prepare")
	}
	return filepath.Join(dir, name)
}
