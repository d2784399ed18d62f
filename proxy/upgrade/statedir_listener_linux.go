package upgrade

import (
	"io/fs"
	"net"
	"os"
	"sync"
)

// Listener is a socket in the directory that can be put back if its file is
// deleted. Whoever accepts from it does not notice.
type Listener struct {
	dir           Dir
	network, name string

	mu      sync.Mutex
	current *net.UnixListener
	file    fs.FileInfo
	closed  bool
}

// NewListener is Listen, for a socket that is to be kept in place.
func (d Dir) NewListener(network, name string) (*Listener, error) {
	l := &Listener{dir: d, network: network, name: name}
	return l, l.Restore()
}

// InPlace reports whether the directory still has this socket.
func (l *Listener) InPlace() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.dir.has(l.name, l.file)
}

// Restore listens anew, unless the socket is in place or has been closed.
func (l *Listener) Restore() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.dir.has(l.name, l.file) {
		return nil
	}
	fresh, err := l.dir.Listen(l.network, l.name)
	if err != nil {
		return err
	}
	if l.current != nil {
		_ = l.current.Close()
	}
	l.current = fresh
	l.file, _ = os.Stat(l.dir.Path(l.name)) // if it has gone again, it is not in place
	return nil
}

func (l *Listener) listener() *net.UnixListener {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.current
}

// Accept returns a *net.UnixConn.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		listener := l.listener()
		conn, err := listener.Accept()
		if err == nil || listener == l.listener() {
			return conn, err
		}
	}
}

// Addr is the socket's address.
func (l *Listener) Addr() net.Addr { return l.listener().Addr() }

// Close stops listening, and leaves the file.
func (l *Listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	return l.current.Close()
}
