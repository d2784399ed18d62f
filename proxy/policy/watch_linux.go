package policy

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// fileWatch wakes when one of some paths may lead to other content. It uses inotify
// directly, because fsnotify does not report a close after a write.
type fileWatch struct {
	fd     int
	events *os.File
	// watched maps each directory entry on the way to the file to its path. The
	// file itself, which may be a bind mount, has an entry without a name.
	watched map[entry]string
}

type entry struct {
	watch int32
	name  string
}

const (
	entryChanges = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	maxSymlinks  = 40
)

func newFileWatch() (*fileWatch, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("%w; raise the sysctl fs.inotify.max_user_instances", err)
	}
	return &fileWatch{fd: fd, events: os.NewFile(uintptr(fd), "inotify")}, nil
}

func (w *fileWatch) close() { _ = w.events.Close() }

// aim watches the paths, and no others.
func (w *fileWatch) aim(paths []string) error {
	defer w.forget(w.watched)
	w.watched = map[entry]string{}
	for _, path := range paths {
		if !filepath.IsAbs(path) {
			dir, err := os.Getwd()
			if err != nil {
				return err
			}
			path = dir + "/" + path // not cleaned: .. may follow a symlink
		}
		if err := w.addSteps(path); err != nil {
			return err
		}
	}
	return nil
}

// addSteps watches every step of the path as it resolves now, so that a swap of any
// symlink or directory is seen. That is how kubelet updates a ConfigMap.
func (w *fileWatch) addSteps(path string) error {
	dir, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0 && links < maxSymlinks; {
		name := rest[0]
		rest = rest[1:]
		next := filepath.Join(dir, name)
		if name != "" && name != "." && name != ".." {
			mask := uint32(entryChanges)
			if len(rest) == 0 {
				mask |= unix.IN_CLOSE_WRITE
			}
			if err := w.add(dir, name, mask); err != nil {
				return err
			}
		}
		target, err := os.Readlink(next)
		if err != nil {
			dir = next
			continue
		}
		links++
		rest = append(strings.Split(target, "/"), rest...)
		if filepath.IsAbs(target) {
			dir = "/"
		}
	}
	return w.add(dir, "", unix.IN_CLOSE_WRITE|unix.IN_ATTRIB)
}

func (w *fileWatch) add(path, name string, mask uint32) error {
	watch, err := unix.InotifyAddWatch(w.fd, path, mask|unix.IN_MASK_ADD)
	if errors.Is(err, unix.ENOSPC) {
		return errors.New("no inotify watch is left; raise the sysctl fs.inotify.max_user_watches")
	}
	// Any other failure is of a path that is missing or unreadable, which reading reports.
	if err == nil {
		w.watched[entry{int32(watch), name}] = filepath.Join(path, name)
	}
	return nil
}

// forget removes the watches that are no longer on the way to the file.
func (w *fileWatch) forget(previous map[entry]string) {
	kept := map[int32]bool{}
	for e := range w.watched {
		kept[e.watch] = true
	}
	for e := range previous {
		if !kept[e.watch] {
			_, _ = unix.InotifyRmWatch(w.fd, uint32(e.watch)) // a deleted file's is gone already
		}
	}
}

// wait returns when the file is worth reading again, or ctx has ended.
func (w *fileWatch) wait(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = w.events.SetReadDeadline(time.Now()) })()
	buffer := make([]byte, 4096)
	for {
		n, err := w.events.Read(buffer)
		if err != nil {
			return err
		}
		if w.concerns(buffer[:n]) {
			pause(ctx)
			return nil
		}
	}
}

func (w *fileWatch) concerns(events []byte) bool {
	for len(events) >= unix.SizeofInotifyEvent {
		watch, mask := int32(binary.NativeEndian.Uint32(events)), binary.NativeEndian.Uint32(events[4:])
		end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(events[12:]))
		name := strings.TrimRight(string(events[unix.SizeofInotifyEvent:end]), "\x00")
		events = events[end:]

		path, watched := w.watched[entry{watch, name}]
		if mask&unix.IN_Q_OVERFLOW != 0 || watched && (mask&unix.IN_CREATE == 0 || !isNewFile(path)) {
			return true
		}
	}
	return false
}

// isNewFile tells a file that its writer has yet to close from a link or directory.
func isNewFile(path string) bool {
	info, err := os.Lstat(path)
	if err != nil {
		return false
	}
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && info.Mode().IsRegular() && stat.Nlink == 1 && info.Size() == 0
}
