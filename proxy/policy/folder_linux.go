package policy

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// lockOutWriters takes a read lease, which makes writers wait until the file is closed. It fails if
// the file is open for writing already. Only the file's owner, or a process with CAP_LEASE, can
// have a lease. For any other process, locked is false.
func lockOutWriters(file *os.File) (locked bool, err error) {
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if errors.Is(err, unix.EAGAIN) && !isRemote(file) {
		return false, errBeingWritten
	}
	return err == nil, nil
}

// isRemote reports whether the file is on a network file system. Those may refuse a
// lease with EAGAIN although nobody is writing.
func isRemote(file *os.File) bool {
	var stat unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &stat) != nil {
		return false
	}
	kind := uint32(stat.Type)
	return kind == unix.NFS_SUPER_MAGIC || kind == unix.CIFS_SUPER_MAGIC || kind == unix.SMB2_SUPER_MAGIC
}

// changeTime is the file's ctime, which moves even when cp -p or tar keeps its mtime.
func changeTime(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}
