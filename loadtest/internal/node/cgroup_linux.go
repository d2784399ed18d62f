package node

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// cgroupsVariable holds the start of the names of this run's cgroups.
const cgroupsVariable = "IMDS_LAB_CGROUPS"

// NewCgroup makes a cgroup at the top of each hierarchy, and returns its name.
// It is removed, with its children, when the test ends.
func NewCgroup(t lab.T) string {
	t.Helper()
	name := cmp.Or(os.Getenv(cgroupsVariable), "imds-lab-") + rand.Text()[:8]
	t.Cleanup(func() { removeCgroups(name) })
	for _, top := range hierarchies() {
		err := os.Mkdir(filepath.Join(top, name), 0o755)
		// A new cpuset of version 1 has no processors, and takes no process until it is given some.
		for _, setting := range []string{"cpuset.cpus", "cpuset.mems"} {
			if value, missing := os.ReadFile(filepath.Join(top, setting)); missing == nil {
				err = errors.Join(err, os.WriteFile(filepath.Join(top, name, setting), value, 0))
			}
		}
		if err != nil {
			t.Fatalf("make a cgroup: %v", err)
		}
	}
	return name
}

// hierarchies lists the cgroup mounts: one for version 2, or several for version 1.
func hierarchies() (tops []string) {
	mounts, _ := os.ReadFile("/proc/self/mounts")
	for line := range strings.Lines(string(mounts)) {
		if fields := strings.Fields(line); strings.HasPrefix(fields[1], "/sys/fs/cgroup") && strings.HasPrefix(fields[2], "cgroup") {
			tops = append(tops, fields[1])
		}
	}
	return tops
}

// removeCgroups removes the cgroups whose names start with the prefix. They are all
// that a machine leaves behind, since no namespace frees them.
func removeCgroups(prefix string) {
	var dirs []string
	for _, top := range hierarchies() {
		ours, _ := filepath.Glob(filepath.Join(top, prefix+"*"))
		for _, own := range ours {
			_ = filepath.WalkDir(own, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					dirs = append(dirs, path)
				}
				return err
			})
		}
	}
	for _, dir := range slices.Backward(dirs) {
		_ = os.Remove(dir) // refused for one that is still in use
	}
}
