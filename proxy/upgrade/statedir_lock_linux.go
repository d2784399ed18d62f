package upgrade

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
)

// Lock is the directory's lock. The zero value, with Dir set, is not held.
type Lock struct {
	Dir  Dir
	file *os.File // nil unless held
}

// Try takes the lock unless another process has it, and reports whether it is
// held. It opens the file anew, since a lock on a deleted file excludes nobody.
func (l *Lock) Try() (bool, error) {
	if l.InPlace() {
		return true, nil
	}
	open := func() (*os.File, error) { return os.OpenFile(l.Dir.Path(LockFile), os.O_CREATE|os.O_RDWR, 0o600) }
	file, err := open()
	if errors.Is(err, fs.ErrNotExist) && l.Dir.Prepare() == nil {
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
	l.Release()
	l.file = file
	return true, nil
}

// InPlace reports whether the lock is held, on the file that the directory has now.
func (l *Lock) InPlace() bool {
	if l.file == nil {
		return false
	}
	held, err := l.file.Stat()
	return err == nil && l.Dir.has(LockFile, held)
}

// Release lets go of the lock, if it is held.
func (l *Lock) Release() {
	if l.file != nil {
		// Closing is not enough while a child that is starting shares the file.
		_ = syscall.Flock(int(l.file.Fd()), syscall.LOCK_UN)
		_ = l.file.Close()
		l.file = nil
	}
}

// has reports whether a name in the directory still leads to that very file.
func (d Dir) has(name string, file fs.FileInfo) bool {
	now, err := os.Stat(d.Path(name))
	return err == nil && os.SameFile(file, now)
}
