package policy

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

// MainKey is the entry of a ConfigMap that holds the policy.
const MainKey = "policy.yaml"

const (
	// settle is the pause after a change, in which an editor finishes its
	// renames, and between looks at a file that is being written.
	settle = 50 * time.Millisecond
	// patience is how long writers may take before they are reported.
	patience = 2 * time.Second
)

var errBeingWritten = errors.New("the file is still open for writing, so it may be incomplete; close it, or write another file and rename that")

// Load reads a policy file, and the files beside it that it includes. It waits
// briefly for a writer to close one.
func Load(path string) (*Policy, error) {
	return newFolder(path).load(context.Background())
}

// Read reads a policy from a stream, stopping at the limit on size.
func Read(name string, stream io.Reader) (*Policy, error) {
	data, err := io.ReadAll(io.LimitReader(stream, MaxSize+1))
	if err != nil {
		return nil, fmt.Errorf("reading the policy: %w", err)
	}
	return Parse(name, data)
}

// FromConfigMap reads the policy in a ConfigMap's data, with the keys that it includes.
// The name stands for the ConfigMap in messages.
func FromConfigMap(name string, data map[string][]byte) (*Policy, error) {
	if _, found := data[MainKey]; !found {
		return nil, fmt.Errorf("the ConfigMap %s has no key %s; put the policy under that key", name, MainKey)
	}
	return assemble(textFile(name, data[MainKey], nil), func(key string) policyFile {
		if text, found := data[key]; found {
			return textFile(key, text, nil)
		}
		return textFile(key, nil, fmt.Errorf("the ConfigMap %s has no such key", name))
	})
}

// folder reads the files of a policy, and remembers what it found in them.
type folder struct {
	main string
	seen []reading
	// held names the files whose writers outlasted our patience, and are not waited for again.
	held map[string]bool
}

type reading struct {
	// name is empty for the main file.
	name, outcome string
}

func newFolder(main string) *folder { return &folder{main: main, held: map[string]bool{}} }

func (f *folder) load(ctx context.Context) (*Policy, error) {
	f.seen = nil
	read := func(name string) ([]byte, error) {
		data, err := f.readClosed(ctx, name)
		f.seen = append(f.seen, reading{name, outcomeOf(data, err)})
		return data, err
	}
	data, err := read("")
	switch {
	case errors.Is(err, errBeingWritten):
		return nil, fmt.Errorf("%s: %w", f.main, err)
	case err != nil:
		return nil, fmt.Errorf("reading the policy: %w", err)
	}
	return assemble(textFile(f.main, data, nil), func(name string) policyFile {
		data, err := read(name)
		if inPath, ok := errors.AsType[*fs.PathError](err); ok {
			err = inPath.Err // the fault names the file
		}
		return textFile(f.path(name), data, err)
	})
}

func outcomeOf(data []byte, err error) string { return fmt.Sprintf("%x %v", sha256.Sum256(data), err) }

// changed reports whether loading again would read anything else.
func (f *folder) changed(ctx context.Context) bool {
	return len(f.seen) == 0 || slices.ContainsFunc(f.seen, func(r reading) bool { return outcomeOf(f.readClosed(ctx, r.name)) != r.outcome })
}

func (f *folder) path(name string) string {
	if name == "" {
		return f.main
	}
	dir, _ := filepath.Split(f.main) // not cleaned: .. may follow a symlink
	return dir + name
}

func (f *folder) readClosed(ctx context.Context, name string) ([]byte, error) {
	for start := time.Now(); ; {
		data, err := f.readOnce(name)
		if open := errors.Is(err, errBeingWritten); !open || f.held[name] || time.Since(start) > patience || !pause(ctx) {
			f.held[name] = open
			return data, err
		}
	}
}

func (f *folder) readOnce(name string) ([]byte, error) {
	file, err := f.open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	release, err := excludeWriters(file)
	if err != nil {
		return nil, err
	}
	defer release()
	return io.ReadAll(io.LimitReader(file, MaxSize+1))
}

// open follows an included file's symlinks only within the folder, and does not wait on a pipe.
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

// pause reports false if ctx ended first.
func pause(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(settle):
		return true
	}
}

// Reloading names the work of a reload to the health check.
const Reloading = "reloading the policy"

// WatchFile calls loaded with the file's policy, or why it has none: once when
// the watch is in place, and then whenever the outcome changes because the file,
// or one that it includes, was replaced or closed after a write. It returns nil
// when ctx ends.
func WatchFile(ctx context.Context, path string, monitor *lifecycle.Monitor, loaded func(*Policy, error)) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		<-ctx.Done() // a pipe can be read only once
		return nil
	}
	watch, err := newFileWatch()
	if err != nil {
		return fmt.Errorf("watching %s: %w", path, err)
	}
	defer watch.close()

	for files := newFolder(path); err == nil && ctx.Err() == nil; {
		paths := []string{path}
		for _, r := range files.seen {
			paths = append(paths, files.path(r.name))
		}
		end := monitor.Begin(Reloading)
		switch err = watch.aim(slices.Compact(paths)); {
		case err != nil:
		case files.changed(ctx):
			// The next round watches any newly included file before it looks again.
			if p, err := files.load(ctx); ctx.Err() == nil {
				loaded(p, err)
			}
		default:
			end() // waiting for a change is no work
			err = watch.wait(ctx)
		}
		end()
	}
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("watching %s: %w", path, err)
}
