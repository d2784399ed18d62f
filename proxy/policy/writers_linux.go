package policy

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// excludeWriters fails if the file is open for writing. Where it can, it also
// holds new writers back until release is called.
func excludeWriters(file *os.File) (release func(), err error) {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return func() {}, err
	}
	// The kernel gives a read lease only on a file that nobody is writing. Network
	// file systems also refuse one when the server has not delegated the file.
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	switch {
	case err == nil:
		return func() { _, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK) }, nil
	case errors.Is(err, unix.EAGAIN) && !isRemote(file), hasVisibleWriter(info):
		return nil, errBeingWritten
	}
	return func() {}, nil
}

func isRemote(file *os.File) bool {
	var fs unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &fs) != nil {
		return false
	}
	kind := uint32(fs.Type)
	return kind == unix.NFS_SUPER_MAGIC || kind == unix.CIFS_SUPER_MAGIC || kind == unix.SMB2_SUPER_MAGIC
}

// hasVisibleWriter searches the processes that we may look into. It stands in
// for the lease, which is only for the file's owner.
func hasVisibleWriter(file os.FileInfo) bool {
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // the pattern is valid
	for _, descriptor := range descriptors {
		// The name is compared first, since a stat of any open file could hang on a dead mount.
		if name, err := os.Readlink(descriptor); err != nil || filepath.Base(name) != file.Name() {
			continue
		}
		link, linkErr := os.Lstat(descriptor) // its mode is the descriptor's
		target, targetErr := os.Stat(descriptor)
		if linkErr == nil && targetErr == nil && link.Mode()&0o200 != 0 && os.SameFile(file, target) {
			return true
		}
	}
	return false
}
