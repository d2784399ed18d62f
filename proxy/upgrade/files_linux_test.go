package upgrade

import (
	"bytes"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestTheActiveProcessPutsItsFilesBackAndCanThenHandOver(t *testing.T) {
	remove := func(name string) func(Dir) error {
		return func(dir Dir) error { return os.RemoveAll(dir.Path(name)) }
	}
	for name, damage := range map[string]func(Dir) error{
		"the directory":       remove(""),
		"the key":             remove(KeyFile),
		"the lock":            remove(LockFile),
		"the control socket":  remove(ControlSocket),
		"the handover socket": remove(HandoverSocket),
		"the key's content":   func(dir Dir) error { return os.Truncate(dir.Path(KeyFile), 0) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			n.key, _, _ = n.dir.TokenKey()
			n.start("standby")
			old := n.start("old")

			if err := damage(n.dir); err != nil {
				t.Fatal(err)
			}
			n.awaitLog(old, "put them back")

			if key, created, err := n.dir.TokenKey(); err != nil || created || !bytes.Equal(key, n.key) {
				t.Errorf("the key is not the same: created %v, %v", created, err)
			}
			if !Taken(t.Context(), n.dir) {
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
	other := Lock{Dir: Dir(t.TempDir())}
	defer other.Release()
	control, err := other.Dir.Listen("unix", ControlSocket)
	if held, _ := other.Try(); err != nil || !held {
		t.Fatal("cannot lock and listen", err)
	}
	defer control.Close()
	if err := unix.Renameat2(unix.AT_FDCWD, string(other.Dir), unix.AT_FDCWD, string(n.dir), unix.RENAME_EXCHANGE); err != nil {
		t.Skip("the file system cannot exchange directories:", err)
	}

	n.awaitLog(old, "another process has become active")
	n.await("the old process stops serving", func() bool { return n.serving.Load() == 0 })
	n.awaitLog(old, "does not answer on its handover socket")
	other.Release()
	n.wantServer("old")
}
