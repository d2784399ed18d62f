// This file keeps the directory that outlives the process: the key of
// the pods' tokens, and the sockets that only its owner may use.

package upgrade

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The files in the directory.
const (
	ControlSocket  = "control.sock"
	HandoverSocket = "handover.sock"
	LockFile       = "serve.lock"
	KeyFile        = "token.key"
	CallersFile    = "callers.json"
)

// Dir is the directory's path.
type Dir string

// Path returns the path of a file in the directory.
func (d Dir) Path(name string) string { return filepath.Join(string(d), name) }

// Prepare creates the directory if it is missing, and closes it to others.
func (d Dir) Prepare() error {
	if err := d.prepare(); err != nil {
		return fmt.Errorf("state directory: %w; point --state-dir at a directory of this user's own", err)
	}
	return nil
}

func (d Dir) prepare() error {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	info, err := os.Stat(string(d))
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(string(d))
	if err != nil {
		return err
	}
	// Kubelet makes a hostPath open to all. But a directory with other files in
	// it, such as /run, is not ours to close; there each file guards itself.
	shared := info.Mode()&os.ModeSticky != 0
	for _, entry := range entries {
		name := entry.Name()
		ours := name == ControlSocket || name == HandoverSocket || name == LockFile || strings.HasPrefix(name, KeyFile) || strings.HasPrefix(name, CallersFile)
		shared = shared || !ours
	}
	switch {
	case !shared:
		return os.Chmod(string(d), 0o700)
	case info.Mode().Perm()&0o022 != 0:
		return fmt.Errorf("other users can write to %s, and so could replace the token key", d)
	}
	return nil
}

// Replace puts a file in place in one step.
func (d Dir) Replace(name string, content []byte) error { return d.write(name, content, os.Rename) }

// write writes a file aside and then puts it in place, so that it is never seen half written.
func (d Dir) write(name string, content []byte, place func(from, to string) error) error {
	draft, err := os.CreateTemp(string(d), name+".*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(content)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	return place(draft.Name(), d.Path(name))
}
