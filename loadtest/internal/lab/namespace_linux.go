package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is one network stack: a cloud, a node or a pod.
type Namespace struct {
	Name string
	// Netlink acts on this namespace, from any goroutine.
	Netlink *netlink.Handle

	t      T
	mu     sync.RWMutex // keeps handle from being closed, and its number reused, during a setns
	handle netns.NsHandle
}

// NewNamespace makes a namespace that has only loopback. It ends with t.
func NewNamespace(t T, name string) *Namespace {
	t.Helper()
	return newNamespace(t, name, unshareNetwork)
}

func unshareNetwork() error { return unix.Unshare(unix.CLONE_NEWNET) }

// unshareUsersAndNetwork moves this thread to a network namespace that a new user
// namespace owns. A process with threads cannot make one, so a child does.
func unshareUsersAndNetwork() error {
	child := exec.Command("sleep", "60")
	child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	becomeUser(child.SysProcAttr, 0)
	if err := child.Start(); err != nil {
		return err
	}
	defer func() {
		_ = child.Process.Kill()
		_ = child.Wait()
	}()
	handle, err := netns.GetFromPid(child.Process.Pid)
	if err != nil {
		return err
	}
	defer handle.Close()
	return netns.Set(handle)
}

func newNamespace(t T, name string, unshare func() error) *Namespace {
	t.Helper()
	must(t, CheckInside(), "make a namespace")
	n := &Namespace{Name: name, t: t}
	must(t, onThread(unshare, func() (err error) {
		if n.handle, err = netns.Get(); err != nil {
			return err
		}
		n.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	}), "make the namespace "+name)
	t.Cleanup(n.close)

	// A new namespace inherits IPv4 settings from the host's, and duplicate
	// address detection would hold up each IPv6 address for a second.
	for _, links := range []string{"all", "default"} {
		n.Sysctl("net/ipv4/conf/"+links+"/rp_filter", "0")
		if HasIPv6() {
			n.Sysctl("net/ipv6/conf/"+links+"/accept_dad", "0")
		}
	}
	must(t, n.Netlink.LinkSetUp(n.Link("lo")), "bring up loopback")
	return n
}

// HasIPv6 reports whether the kernel has IPv6.
func HasIPv6() bool {
	_, err := os.Stat("/proc/sys/net/ipv6")
	return !errors.Is(err, fs.ErrNotExist)
}

func (n *Namespace) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.handle.IsOpen() {
		n.Netlink.Close()
		n.handle.Close()
	}
}

// FD is the namespace's file descriptor, as for nftables.WithNetNSFd.
func (n *Namespace) FD() int { return int(n.handle) }

// Path is a file by which other processes in the lab can join the namespace.
func (n *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.FD()) }

// Do calls f in the namespace. Sockets and processes that f makes stay there;
// goroutines that it starts are not in it.
func (n *Namespace) Do(f func() error) error {
	return onThread(func() error {
		n.mu.RLock()
		defer n.mu.RUnlock()
		if !n.handle.IsOpen() {
			return fmt.Errorf("%s has been removed", n.Name)
		}
		return netns.Set(n.handle)
	}, f)
}

// DoAt is [Namespace.Do] for a namespace that another process of the lab has mounted.
func DoAt(path string, f func() error) error {
	handle, err := netns.GetFromPath(path)
	if err != nil {
		return err
	}
	defer handle.Close()
	return onThread(func() error { return netns.Set(handle) }, f)
}

// onThread calls f after move has put this thread in another network namespace.
func onThread(move, f func() error) error {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		// A thread that cannot go home stays locked, and so ends with its goroutine.
		if netns.Set(home) == nil {
			runtime.UnlockOSThread()
		}
		home.Close()
	}()
	if err := move(); err != nil {
		return err
	}
	return f()
}

// Sysctl sets a key such as "net/ipv4/ip_forward".
func (n *Namespace) Sysctl(key, value string) {
	n.t.Helper()
	must(n.t, n.Do(func() error { return os.WriteFile("/proc/sys/"+key, []byte(value), 0) }), "set a sysctl in "+n.Name)
}

// DialContext connects from the namespace.
func (n *Namespace) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = n.Do(func() error {
		// Racing two address families would dial from other goroutines.
		conn, err = (&net.Dialer{FallbackDelay: -1}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Dial opens a TCP connection that must succeed, and that ends with the test.
func (n *Namespace) Dial(address string) net.Conn {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	conn, err := n.DialContext(ctx, "tcp", address)
	must(n.t, err, "connect from "+n.Name)
	n.t.Cleanup(func() { conn.Close() })
	return conn
}

// Listen opens a TCP listener that ends with the test.
func (n *Namespace) Listen(address string) net.Listener {
	n.t.Helper()
	var config net.ListenConfig
	config.SetMultipathTCP(false) // which lacks the TTL options that the emulators set
	var listener net.Listener
	must(n.t, n.Do(func() (err error) {
		listener, err = config.Listen(context.Background(), "tcp", address)
		return err
	}), "listen in "+n.Name)
	n.t.Cleanup(func() { listener.Close() })
	return listener
}
