package upgrade

import (
	"bytes"
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestTheActiveProcessPutsItsFilesBackAndCanThenHandOver(t *testing.T) {
	remove := func(name string) func(Dir) error {
		return func(dir Dir) error {
			// The process may put a file back before the directory is empty.
			if err := os.RemoveAll(dir.Path(name)); !errors.Is(err, unix.ENOTEMPTY) {
				return err
			}
			return nil
		}
	}
	for name, damage := range map[string]func(Dir) error{
		"the directory":       remove(""),
		"the key":             remove(keyFile),
		"the lock":            remove(lockFile),
		"the control socket":  remove(ControlSocket),
		"the handover socket": remove(handoverSocket),
		"the key's content":   func(dir Dir) error { return os.Truncate(dir.Path(keyFile), 0) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			n.key, _, _ = n.dir.TokenKey()
			n.start("standby")
			old := n.start("old")

			// The second repair shows that a new directory is watched too.
			for range 2 {
				old.logs.TakeAll()
				must(t, damage(n.dir))
				n.awaitLog(old, "put them back")
				time.Sleep(4 * repairDelay)
			}

			if key, created, err := n.dir.TokenKey(); err != nil || created || !bytes.Equal(key, n.key) {
				t.Errorf("the key is not the same: created %v, %v", created, err)
			}
			if !n.dir.InUse(t.Context()) {
				t.Error("the control socket does not answer")
			}
			// Whoever stands by must be held back by the new lock file too.
			n.start("new")
			old.stop()
			for range 50 {
				n.wantServer("new")
			}
		})
	}
}

func TestAProcessThatWasOvertakenInAnEmptiedDirectoryStandsBy(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	old := n.start("old")

	// Another process's files take the place of the old one's in one step.
	other := dirLock{dir: Dir(t.TempDir())}
	defer other.unlock()
	control, err := other.dir.listen("unix", ControlSocket)
	if held, _ := other.try(); err != nil || !held {
		t.Fatal("cannot lock and listen", err)
	}
	defer control.Close()
	if err := unix.Renameat2(unix.AT_FDCWD, string(other.dir), unix.AT_FDCWD, string(n.dir), unix.RENAME_EXCHANGE); err != nil {
		t.Fatal("the file system cannot exchange directories:", err)
	}

	n.awaitLog(old, "another process has become active")
	n.await("the old process stops serving", func() bool { return n.serving.Load() == 0 })
	n.awaitLog(old, "does not answer on its handover socket")
	other.unlock()
	n.wantServer("old")
}
