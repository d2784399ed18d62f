package podnet

import (
	"errors"
	"fmt"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// subscribe opens a socket for the notifications of the thread's namespace.
func subscribe(protocol int, groups ...int) (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return 0, fmt.Errorf("open a netlink socket: %w", err)
	}
	addr := &unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, group := range groups {
		addr.Groups |= 1 << (group - 1)
	}
	if err := unix.Bind(fd, addr); err != nil {
		_ = unix.Close(fd)
		return 0, fmt.Errorf("follow the namespace's changes, which takes the capability NET_ADMIN: %w", err)
	}
	return fd, nil
}

type eventBuffer [16 << 10]byte

var eventBuffers = sync.Pool{New: func() any { return new(eventBuffer) }}

// readEvents passes on the notifications that are waiting, oldest first. It reports
// whether any may have been lost.
func readEvents(fd int, each func(syscall.NetlinkMessage)) (lost bool) {
	// The socket's buffer holds fewer messages than this, so only a pod that keeps sending reaches the
	// limit.
	const maxReads = 512
	buffer := eventBuffers.Get().(*eventBuffer)
	defer eventBuffers.Put(buffer)
	for range maxReads {
		size, from, err := unix.Recvfrom(fd, buffer[:], 0)
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		var messages []syscall.NetlinkMessage
		// A pod with NET_ADMIN can send to the socket too. The kernel's address is zero.
		if sender, ok := from.(*unix.SockaddrNetlink); ok && sender.Pid == 0 {
			messages, err = syscall.ParseNetlinkMessage(buffer[:size])
		}
		lost = lost || err != nil
		for _, m := range messages {
			each(m)
		}
	}
	return lost
}

// poller waits for the mount table and for every namespace's notifications, on one
// thread. Go's own poller would make a new pod wait its turn among the requests.
type poller struct{ epoll, mounts, stop int }

// These are the keys of the poller's own events. Any other key is a namespace's inode.
const (
	mountsKey = iota
	stopKey
)

func newPoller() (_ *poller, err error) {
	p := &poller{-1, -1, -1}
	if p.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err == nil {
		// inotify says nothing of mounts, but the mount table can be polled.
		p.mounts, err = unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	if err == nil {
		p.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if err == nil {
		err = errors.Join(epollArm(p.epoll, p.mounts, unix.EPOLLPRI, mountsKey), epollArm(p.epoll, p.stop, unix.EPOLLIN, stopKey))
	}
	if err != nil {
		p.close()
		return nil, fmt.Errorf("follow the mount table: %w", err)
	}
	return p, nil
}

// epollArm adds a descriptor to an epoll instance, or arms it again.
func epollArm(epoll, fd int, events uint32, key uint64) error {
	event := &unix.EpollEvent{Events: events, Fd: int32(key), Pad: int32(key >> 32)}
	err := unix.EpollCtl(epoll, unix.EPOLL_CTL_MOD, fd, event)
	if errors.Is(err, unix.ENOENT) {
		err = unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, event)
	}
	return err
}

// epollWait returns the keys of the next events. A negative timeout waits for ever.
func epollWait(epoll, timeoutMillis int) (keys []uint64) {
	var events [64]unix.EpollEvent
	count, _ := unix.EpollWait(epoll, events[:], timeoutMillis) // only a signal makes it fail
	for _, event := range events[:max(count, 0)] {
		keys = append(keys, uint64(uint32(event.Fd))|uint64(event.Pad)<<32)
	}
	return keys
}

func (p *poller) interrupt() { _, _ = unix.Write(p.stop, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

func (p *poller) close() {
	for _, fd := range []int{p.epoll, p.mounts, p.stop} {
		_ = unix.Close(fd)
	}
}
