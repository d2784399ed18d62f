package server

import (
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// transfer reads and writes a socket by system calls that the scheduler is not told
// of. The socket never blocks, but a write runs the whole network stack, which is
// long enough for the scheduler to give the goroutine's core to another thread.
type transfer struct {
	raw syscall.RawConn
	// attempt is bound once, since a new closure for each call would be allocated.
	attempt func(fd uintptr) bool

	// The call in progress, and its result.
	call   uintptr
	buffer []byte
	size   uintptr
	errno  syscall.Errno
}

func (s *socket) prepare(call uintptr, buffer []byte) *transfer {
	t := &s.transfer
	if t.raw == nil {
		t.raw, _ = s.SyscallConn() // fails only for a nil connection
		t.attempt = t.try
	}
	t.call, t.buffer = call, buffer
	return t
}

// try reports false if the socket is not ready.
func (t *transfer) try(fd uintptr) bool {
	t.size, _, t.errno = unix.RawSyscall(t.call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(t.buffer))), uintptr(len(t.buffer)))
	return t.errno != unix.EAGAIN
}

// result takes the poller's error, which is a deadline or a close.
func (t *transfer) result(err error) (int, error) {
	t.buffer = nil
	switch {
	case err != nil:
		return 0, err
	case t.errno != 0:
		return 0, t.errno
	}
	return int(t.size), nil
}

func (s *socket) Read(buffer []byte) (int, error) {
	t := s.prepare(unix.SYS_READ, buffer)
	size, err := t.result(t.raw.Read(t.attempt))
	if size == 0 && err == nil && len(buffer) > 0 {
		return 0, io.EOF
	}
	return size, err
}

func (s *socket) Write(buffer []byte) (written int, err error) {
	for size := 0; written < len(buffer) && err == nil; written += size {
		t := s.prepare(unix.SYS_WRITE, buffer[written:])
		size, err = t.result(t.raw.Write(t.attempt))
	}
	return written, err
}
