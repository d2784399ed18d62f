package traffic

import (
	"errors"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// From returns count clients that send a request from a pod to the metadata address.
func From(pod *lab.Pod, count int, request Request) []Client {
	return slices.Repeat([]Client{{Request: request, Dial: func() (Conn, error) { return dial(pod.Do) }}}, count)
}

// FromHere is [From] for a process that runs in one of the lab's pods.
func FromHere(count int, request Request) []Client {
	here := func(f func() error) error { return f() }
	return slices.Repeat([]Client{{Request: request, Dial: func() (Conn, error) { return dial(here) }}}, count)
}

// FromMount is [From] for any process of the lab, which knows a pod only by its NetnsPath.
func FromMount(path string, count int, request Request) []Client {
	there := func(f func() error) error { return lab.DoAt(path, f) }
	return slices.Repeat([]Client{{Request: request, Dial: func() (Conn, error) { return dial(there) }}}, count)
}

// dial stays in the pod only to make the socket. Waiting there for the
// handshake would hold a thread, which costs as much as the server's work; the
// first write waits instead.
func dial(inPod func(func() error) error) (Conn, error) {
	var fd int
	if err := inPod(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}); err != nil {
		return nil, err
	}
	err := unix.Connect(fd, &unix.SockaddrInet4{Addr: netip.MustParseAddr(lab.MetadataIPv4).As4(), Port: 80})
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		unix.Close(fd)
		return nil, os.NewSyscallError("connect", err)
	}
	return os.NewFile(uintptr(fd), "the connection"), nil
}
