package upgrade

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"
)

// Listen replaces a socket in the directory with one that only its owner can
// connect to. The file outlives the listener, which a successor may still hold.
func (d Dir) Listen(network, name string) (*net.UnixListener, error) {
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
