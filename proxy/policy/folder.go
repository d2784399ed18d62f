package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

const (
	// saveDelay is enough for an editor to finish the renames and writes of one save.
	saveDelay = 50 * time.Millisecond
	// quietDelay is how long a file must stay unchanged to count as complete, where
	// the system does not say whether a writer has it open.
	quietDelay = time.Second
	// writerTimeout is how long a load waits for a file that is being written.
	writerTimeout = 2 * time.Second
)

// Reloading is the name under which the health check reports a stuck reload.
const Reloading = "reloading the policy"

var errBeingWritten = errors.New("the file is still open for writing, so it may be incomplete; close it, or write another file and rename that")

// WatchFile calls loaded with the file's policy or its error: once at the start, and
// again after each change to the file or to a file that it includes. It returns
// when ctx ends.
//
// It polls, because that works the same through symlinks, bind mounts and network file
// systems, and needs no inotify instance, of which a busy node may have none left.
func WatchFile(ctx context.Context, path string, monitor *lifecycle.Monitor, loaded func(*Policy, error)) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		<-ctx.Done() // a pipe can be read only once
		return
	}
	f := &folder{main: path}
	for {
		end := monitor.Begin(Reloading)
		if f.changed() && lifecycle.Sleep(ctx, saveDelay) {
			if p, err := f.load(ctx); ctx.Err() == nil {
				loaded(p, err)
			}
		}
		end()
		if !lifecycle.Sleep(ctx, lifecycle.UntilNextPoll()) {
			return
		}
	}
}

// folder reads a policy's files from the disk, and notices when they change.
type folder struct {
	// main is the path of the main file. The included files are beside it.
	main string
	// files are the files that the last load read, with the main file first.
	files []fileState
}

// fileState is the outcome of reading a file. Either info or err is set.
type fileState struct {
	// name is empty for the main file.
	name string
	data []byte
	info fs.FileInfo
	err  error
	// busySince is set while a file is being written, and this earlier outcome stands in for it.
	busySince time.Time
}

// changed reports whether the policy needs loading again.
func (f *folder) changed() bool {
	return len(f.files) == 0 || slices.ContainsFunc(f.files, f.fileChanged)
}

func (f *folder) fileChanged(last fileState) bool {
	if !last.busySince.IsZero() {
		return true
	}
	if last.err != nil {
		// An error can end with no change to the file, as when its writer closes it.
		_, _, err := f.read(last.name)
		return err == nil || err.Error() != last.err.Error()
	}
	info, _ := os.Stat(f.path(last.name))
	return !sameVersion(last.info, info)
}

// sameVersion reports whether a file is unchanged. It is false if either info is nil, because a
// stat failed.
func sameVersion(a, b fs.FileInfo) bool {
	return os.SameFile(a, b) && a.Size() == b.Size() && changeTime(a).Equal(changeTime(b))
}

func (f *folder) load(ctx context.Context) (*Policy, error) {
	previous := map[string]fileState{}
	for _, state := range f.files {
		previous[state.name] = state
	}
	f.files = nil
	data, err := f.readSettled(ctx, "", previous, time.Now().Add(writerTimeout))
	switch {
	case errors.Is(err, errBeingWritten):
		return nil, fmt.Errorf("%s: %w", f.main, err)
	case err != nil:
		return nil, fmt.Errorf("reading the policy: %w", err)
	}
	f.files[0].data = nil // only an included file's text is used again
	// The included files share one wait, so that it does not grow with their number.
	deadline := sync.OnceValue(func() time.Time { return time.Now().Add(writerTimeout) })
	return assemble(textFile(f.main, data, nil), func(name string) policyFile {
		data, err := f.readSettled(ctx, name, previous, deadline())
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err // the message already names the file
		}
		return textFile(f.path(name), data, err)
	})
}

// readSettled reads a file, and notes the outcome. It waits until the deadline for a file that is being
// written. An included file that was read before gets no wait, which would delay the changes of other
// teams. Its earlier outcome stands for writerTimeout instead.
func (f *folder) readSettled(ctx context.Context, name string, previous map[string]fileState, deadline time.Time) ([]byte, error) {
	last, known := previous[name]
	state := fileState{name: name}
	for {
		state.data, state.info, state.err = f.read(name)
		if !errors.Is(state.err, errBeingWritten) || errors.Is(last.err, errBeingWritten) {
			break
		}
		if known && name != "" {
			if last.busySince = cmp.Or(last.busySince, time.Now()); time.Since(last.busySince) < writerTimeout {
				state = last
			}
			break
		}
		if time.Now().After(deadline) || !lifecycle.Sleep(ctx, saveDelay) {
			break
		}
	}
	f.files = append(f.files, state)
	return state.data, state.err
}

// read fails with errBeingWritten if the file may be incomplete. The first half of a
// policy is often valid, and can give a pod the wrong identity.
func (f *folder) read(name string) ([]byte, fs.FileInfo, error) {
	file, err := f.open(name)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	locked, err := lockOutWriters(file)
	if err != nil {
		return nil, nil, err
	}
	start := time.Now()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, nil, err
	}
	// This comes after the read, so that it also shows a write during the read.
	info, err := file.Stat()
	if err != nil {
		return nil, nil, err
	}
	if info.Mode().IsRegular() && !isStable(changeTime(info), start, locked) {
		return nil, nil, errBeingWritten
	}
	return data, info, nil
}

// isStable reports whether a file had stayed unchanged for long enough when its read started.
func isStable(changed, readStart time.Time, locked bool) bool {
	delay := quietDelay
	if locked {
		delay = saveDelay
	}
	// A time far in the future comes from another machine's clock, and is no reason to wait.
	return readStart.Sub(changed) >= delay || time.Until(changed) > quietDelay
}

// open opens the main file or an included file. For an included file it follows symlinks only
// within the folder, and refuses a pipe, on which a team could make every reload hang.
func (f *folder) open(name string) (*os.File, error) {
	if name == "" {
		return os.Open(f.main)
	}
	root, err := os.OpenRoot(f.path("."))
	if err != nil {
		return nil, err
	}
	defer root.Close()
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(errors.New("it is not a regular file"), file.Close())
	}
	return file, nil
}

func (f *folder) path(name string) string {
	if name == "" {
		return f.main
	}
	dir, _ := filepath.Split(f.main) // not cleaned, since .. may follow a symlink
	return dir + name
}
