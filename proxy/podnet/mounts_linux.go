package podnet

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// openThreadNamespace opens the calling thread's network namespace.
func openThreadNamespace() (int, error) {
	return unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
}

// nodeNamespace returns a descriptor of the node's namespace. Its first call comes before
// any thread has left that namespace.
var nodeNamespace = sync.OnceValues(openThreadNamespace)

// findMounts lists the namespaces in the folders. It leaves out the node's own, which
// Docker mounts there too. After an error, it still returns the namespaces that it found.
func findMounts(dirs []string) (found []mount, err error) {
	var node unix.Stat_t
	fd, err := nodeNamespace()
	if err == nil {
		err = unix.Fstat(fd, &node)
	}
	if err != nil {
		return nil, fmt.Errorf("open the node's network namespace: %w", err)
	}
	places := map[uint64]int{}
	for _, dir := range dirs {
		entries, listErr := os.ReadDir(dir)
		if listErr != nil && !errors.Is(listErr, fs.ErrNotExist) {
			err = errors.Join(err, fmt.Errorf("list network namespaces: %w", listErr))
		}
		for _, entry := range entries {
			// A runtime makes an empty file first, and then mounts the namespace on it.
			var file unix.Stat_t
			at := filepath.Join(dir, entry.Name())
			if unix.Lstat(at, &file) != nil || file.Dev != node.Dev || file.Ino == node.Ino {
				continue
			}
			if i, ok := places[file.Ino]; ok {
				found[i].paths = append(found[i].paths, at)
				continue
			}
			places[file.Ino] = len(found)
			found = append(found, mount{paths: []string{at}, inode: file.Ino, created: time.Unix(file.Mtim.Unix())})
		}
	}
	return found, err
}

// id adds the creation time to the inode, because the kernel reuses inodes. It leaves out
// the path, because a namespace can be mounted again under another name.
func (m mount) id() string { return fmt.Sprintf("%d:%d", m.inode, m.created.UnixNano()) }

// hasGone reports whether the namespace was unmounted. It is false if the folder only cannot be
// read just now.
func (m mount) hasGone() bool {
	var file unix.Stat_t
	err := unix.Lstat(m.paths[0], &file)
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || err == nil && file.Ino != m.inode
}

var errUnmounted = errors.New("the namespace has been unmounted since it was found")

func (m mount) open() (int, error) {
	fd, err := unix.Open(m.paths[0], unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0)
	if errors.Is(err, unix.ENOENT) {
		return -1, errUnmounted
	} else if err != nil {
		return -1, &fs.PathError{Op: "open", Path: m.paths[0], Err: err}
	}
	var file unix.Stat_t
	if unix.Fstat(fd, &file) != nil || file.Ino != m.inode || !m.created.Equal(time.Unix(file.Mtim.Unix())) {
		_ = unix.Close(fd)
		return -1, errUnmounted
	}
	return fd, nil
}

// visit runs work inside the namespace.
func (m mount) visit(work func() error) error {
	fd, err := m.open()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return inside(fd, work)
}

// inside runs work on a thread that is in a namespace. The sockets that work opens stay there.
func inside(namespace int, work func() error) error {
	return onThread(func() error { return unix.Setns(namespace, unix.CLONE_NEWNET) }, work)
}

// onThread runs work once move has taken the thread to another namespace.
func onThread(move, work func() error) error {
	node, err := nodeNamespace()
	if err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		// /proc/self shows the main thread's namespace to the whole process, so that thread
		// must not move. It stays locked here, which makes the call below use another thread.
		if unix.Gettid() == unix.Getpid() {
			done <- onThread(move, work)
			runtime.UnlockOSThread()
			return
		}
		if err := move(); err != nil {
			runtime.UnlockOSThread()
			done <- fmt.Errorf("enter a network namespace, which takes the capability SYS_ADMIN: %w", err)
			return
		}
		err := work()
		// A thread that cannot return stays locked, and so ends with its goroutine.
		if unix.Setns(node, unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
		done <- err
	}()
	return <-done
}
