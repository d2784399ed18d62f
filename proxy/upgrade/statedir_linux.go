package upgrade

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

const (
	// repairDelay lets a command that empties the directory finish before the repair.
	repairDelay = 50 * time.Millisecond
	// maxRepairDelay limits the back-off of a repair that fails. It is below repairTimeout.
	maxRepairDelay = 2 * time.Second
)

// activeFiles are the files that the active process keeps in the state directory. Without
// them a new process would not find it, and would void the session tokens that pods hold.
type activeFiles struct {
	dir               Dir
	key               []byte // nil if there is none to keep
	lock              *dirLock
	handover, control socketFile
	log               *zap.Logger
}

// keep repairs the files whenever the directory changes, until ctx ends. It calls
// overtaken if another process has become active before the repair. While the directory
// cannot be watched, each new attempt to watch it checks the files too.
func (f *activeFiles) keep(ctx context.Context, overtaken func()) {
	attempt := func() error {
		if intact, err := f.awaitChange(ctx); intact {
			return err
		}
		// A process that takes the lock and then finds the ports in use unlocks again,
		// and makes no control socket.
		err := f.repair()
		if errors.Is(err, errLocked) && !f.control.inPlace(f.dir) && f.dir.InUse(ctx) {
			f.log.Warn("the state directory was emptied, and another process has become active; standing by")
			overtaken()
		}
		return err
	}
	for ; ctx.Err() == nil; lifecycle.Sleep(ctx, repairDelay) {
		lifecycle.Retry(ctx, maxRepairDelay, attempt, func(err error) {
			f.log.Warn("cannot keep the files of the state directory in place; trying again", zap.String("dir", string(f.dir)), zap.Error(err))
		})
	}
}

// awaitChange returns false at once if a file needs repair. Otherwise it waits for the next
// change in the directory. The watch starts before the check, so no change is missed.
func (f *activeFiles) awaitChange(ctx context.Context) (intact bool, _ error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return f.intact(), fmt.Errorf("watching it: %w; raise fs.inotify.max_user_instances", err)
	}
	defer func() { go watcher.Close() }() // closing takes milliseconds, which a handover should not wait for
	err = watcher.Add(string(f.dir))
	if intact = f.intact(); intact && err == nil {
		select {
		case <-watcher.Events:
		case <-watcher.Errors:
		case <-ctx.Done():
		}
	}
	return intact, err
}

func (f *activeFiles) intact() bool {
	return f.lock.inPlace() && f.keyInPlace() && f.handover.inPlace(f.dir) && f.control.inPlace(f.dir)
}

func (f *activeFiles) keyInPlace() bool {
	text, _ := os.ReadFile(f.dir.Path(keyFile)) // an unreadable file does not hold the key
	return f.key == nil || bytes.Equal(text, keyText(f.key))
}

var errLocked = errors.New("another process holds the lock")

func (f *activeFiles) repair() error {
	if err := f.dir.Prepare(); err != nil {
		return err
	}
	if held, err := f.lock.try(); !held {
		return cmp.Or(err, errLocked)
	}
	if !f.keyInPlace() {
		if err := f.dir.Replace(keyFile, keyText(f.key)); err != nil {
			return err
		}
	}
	if err := f.openSockets(); err != nil {
		return err
	}
	f.log.Warn("files of the state directory were deleted or replaced; put them back", zap.String("dir", string(f.dir)))
	return nil
}

// openSockets opens the control socket last, since it tells other processes that all is there.
func (f *activeFiles) openSockets() error {
	return errors.Join(f.handover.open(f.dir), f.control.open(f.dir))
}

func (f *activeFiles) closeSockets() {
	f.control.close()
	f.handover.close()
}

// dirLock is the lock that the active process holds.
type dirLock struct {
	dir  Dir
	file *os.File // nil unless held
}

// try takes the lock unless another process has it, and reports whether it is
// held. It opens the file anew, since a lock on a deleted file excludes nobody.
func (l *dirLock) try() (bool, error) {
	if l.inPlace() {
		return true, nil
	}
	open := func() (*os.File, error) { return os.OpenFile(l.dir.Path(lockFile), os.O_CREATE|os.O_RDWR, 0o600) }
	file, err := open()
	if errors.Is(err, fs.ErrNotExist) && l.dir.Prepare() == nil {
		file, err = open()
	}
	if err != nil {
		return false, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		_ = file.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			return false, nil
		}
		return false, fmt.Errorf("locking %s: %w", file.Name(), err)
	}
	l.unlock()
	l.file = file
	return true, nil
}

// inPlace reports whether the lock is held, on the file that the directory has now.
func (l *dirLock) inPlace() bool {
	if l.file == nil {
		return false
	}
	held, err := l.file.Stat()
	return err == nil && l.dir.has(lockFile, held)
}

func (l *dirLock) unlock() {
	if l.file != nil {
		// Closing is not enough while a child process that is starting shares the file.
		_ = syscall.Flock(int(l.file.Fd()), syscall.LOCK_UN)
		_ = l.file.Close()
		l.file = nil
	}
}

// socketFile is a Unix socket in the directory.
type socketFile struct {
	network, name string
	// serve accepts connections until the listener is closed.
	serve func(net.Listener)

	listener net.Listener
	file     fs.FileInfo
	serving  sync.WaitGroup
}

// open listens and serves, unless the socket is in place.
func (s *socketFile) open(dir Dir) error {
	if s.inPlace(dir) {
		return nil
	}
	listener, err := dir.listen(s.network, s.name)
	if err != nil {
		return err
	}
	s.close()
	s.listener = listener
	s.file, _ = os.Stat(dir.Path(s.name)) // if the file has gone again, the socket is not in place
	s.serving.Go(func() { s.serve(listener) })
	return nil
}

func (s *socketFile) inPlace(dir Dir) bool { return dir.has(s.name, s.file) }

// close waits for serve to return. It leaves the file.
func (s *socketFile) close() {
	if s.listener != nil {
		_ = s.listener.Close()
	}
	s.serving.Wait()
}

// has reports whether a name in the directory still leads to that very file.
func (d Dir) has(name string, file fs.FileInfo) bool {
	now, err := os.Stat(d.Path(name))
	return err == nil && os.SameFile(file, now)
}

// listen replaces a socket in the directory with one that only its owner can
// connect to. Closing the listener leaves the file, which may be a new process's by then.
func (d Dir) listen(network, name string) (*net.UnixListener, error) {
	if err := os.Remove(d.Path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// The file takes the socket's mode at bind, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(controlErr, err)
	}}
	listener, err := atShortPath(d, name, func(path string) (net.Listener, error) {
		return config.Listen(context.Background(), network, path)
	})
	if err != nil {
		return nil, err
	}
	unix := listener.(*net.UnixListener)
	unix.SetUnlinkOnClose(false)
	return unix, nil
}

// Dial connects to a socket in the directory.
func (d Dir) Dial(ctx context.Context, network, name string) (net.Conn, error) {
	return atShortPath(d, name, func(path string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, path)
	})
}

// atShortPath gets round the limit of 107 bytes on a socket's path.
func atShortPath[T any](d Dir, name string, use func(path string) (T, error)) (none T, err error) {
	if path := d.Path(name); len(path) < len(syscall.RawSockaddrUnix{}.Path) {
		return use(path)
	}
	dir, err := os.Open(string(d))
	if err != nil {
		return none, err
	}
	defer dir.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), name))
}
