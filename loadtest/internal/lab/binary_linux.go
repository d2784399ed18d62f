package lab

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// BinaryVariable names an imds-proxy to use instead of the usual one.
const BinaryVariable = "IMDS_LAB_BINARY"

// OpenProxy opens the imds-proxy that [BinaryVariable] names, or else the one
// beside this program.
func OpenProxy() (*os.File, error) {
	path := os.Getenv(BinaryVariable)
	if path == "" {
		self, err := os.Executable()
		if err != nil {
			return nil, err
		}
		path = filepath.Join(filepath.Dir(self), "imds-proxy")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("%w: build it with `go build -o bin/ ./cmd/...`, or name one in %s", err, BinaryVariable)
	}
	return file, nil
}

// buildProxy builds the module's imds-proxy into a file that has no name, so
// that none is left if we are killed.
func buildProxy() (*os.File, error) {
	if os.Getenv(BinaryVariable) != "" {
		return OpenProxy()
	}
	root, err := ModuleRoot()
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("imds-proxy", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make room for the proxy's binary: %w", err)
	}
	binary := os.NewFile(uintptr(fd), "imds-proxy")
	// Unlike "go build", "go run" keeps what it links in the build cache.
	// The settings are the image's, so the two share compiled packages.
	build := exec.Command("go", "run", "-trimpath", "-exec", "cat", "./cmd/imds-proxy")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	var complaints bytes.Buffer
	build.Dir, build.Stdout, build.Stderr = root, binary, &complaints
	if err := build.Run(); err != nil {
		binary.Close()
		return nil, fmt.Errorf("build imds-proxy: %w\n%s", err, &complaints)
	}
	return binary, nil
}

// ModuleRoot is the top of the source tree in which a test runs.
func ModuleRoot() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no go.mod above the working directory: name a binary in %s", BinaryVariable)
}

// dependOnProxySource makes "go test" forget a cached result when the proxy
// changes. It knows only what a test imports, and the files and variables that
// it looks at while it runs.
func dependOnProxySource() {
	if path := os.Getenv(BinaryVariable); path != "" {
		_, _ = os.Stat(path)
	}
	root, err := ModuleRoot()
	if err != nil {
		return
	}
	for _, part := range []string{"go.mod", "cmd/imds-proxy", "cmd/internal", "internal", "proxy", "providers"} {
		// Listing a directory records the size and time of all that it holds.
		_ = filepath.WalkDir(filepath.Join(root, part), func(_ string, entry fs.DirEntry, err error) error {
			if err == nil && strings.HasPrefix(entry.Name(), "testdata") {
				return fs.SkipDir
			}
			return err
		})
	}
}
