package upgrade

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"
)

// The protocol is spoken between releases, with one JSON message in each packet:
//
//  1. The active process sends "offer" to every process that connects. The offer lists
//     its versions of the protocol, and carries its listening sockets.
//  2. The new process sends "claim" when it is ready.
//  3. The old process stops writing rules, frees the lock and sends "released".
//  4. The new process takes the lock and the pods, and sends "serving".
//
// In place of the claim, a process may send "snapshot". The answer has a "part" message
// for each part, followed by packets of the part's bytes, and then an "end" message.
const (
	version = 2
	// Version 1 has the same messages, but its processes cannot serve a pod that has the
	// proxy's rules inside it. So only a process that serves no pods offers version 1.
	version1 = 1

	handoverNetwork = "unixpacket"

	stepOffer    = "offer"
	stepClaim    = "claim"
	stepUnlocked = "released"
	stepServing  = "serving"
	stepSnapshot = "snapshot"
	stepPart     = "part"
	stepEnd      = "end"

	maxMessage = 16 << 10
	maxSockets = 253 // the kernel's limit for one message
	// maxSnapshot is far above the size of a full cache, and below the chart's memory limit.
	maxSnapshot = 64 << 20
	// A process that has made its offer is awake, and gets snapshotAttempts of snapshotTimeout each to
	// send its snapshot. After that it is taken to be stuck, and must not hold up its replacement.
	snapshotTimeout  = 5 * time.Second
	snapshotAttempts = 3
)

type message struct {
	Step     string `json:"step"`
	Versions []int  `json:"versions,omitempty"`
	// Addrs names an offer's descriptors, in order. In a claim, it lists the new process's addresses.
	Addrs []netip.AddrPort `json:"addrs,omitempty"`
	// Name and Size describe a part of a snapshot.
	Name string `json:"name,omitempty"`
	Size int    `json:"size,omitempty"`

	files []*os.File
}

func (m message) closeFiles() {
	for _, file := range m.files {
		_ = file.Close()
	}
}

// connection is a connection to another process. It is nil if there is no such process.
type connection struct{ conn *net.UnixConn }

func dialActive(ctx context.Context, dir Dir) (*connection, error) {
	conn, err := dir.Dial(ctx, handoverNetwork, handoverSocket)
	if err != nil {
		return nil, err
	}
	return &connection{conn.(*net.UnixConn)}, nil
}

func (c *connection) close() {
	if c != nil {
		_ = c.conn.Close()
	}
}

func (c *connection) send(m message, fds ...int) error {
	if c == nil {
		return net.ErrClosed
	}
	packet, err := json.Marshal(m)
	if err != nil {
		return err
	}
	var rights []byte
	if len(fds) > 0 {
		rights = syscall.UnixRights(fds...)
	}
	_, _, err = c.conn.WriteMsgUnix(packet, rights, nil)
	return err
}

// offer sends the listeners' descriptors. It does not go through File, which
// would make the shared sockets blocking for both processes.
func (c *connection) offer(offered listeners, servesPods bool) error {
	m := message{Step: stepOffer, Versions: []int{version}}
	if !servesPods {
		m.Versions = append(m.Versions, version1)
	}
	var fds []int
	for addr, listener := range offered {
		raw, err := listener.SyscallConn()
		if err != nil {
			return err
		}
		// The descriptor stays valid: no listener is closed while offers are made.
		if err := raw.Control(func(fd uintptr) { fds = append(fds, int(fd)) }); err != nil {
			return err
		}
		m.Addrs = append(m.Addrs, addr)
	}
	return c.send(m, fds...)
}

// expect waits for the next message, which must be of one of the given steps.
func (c *connection) expect(steps ...string) (message, error) {
	var m message
	packet, control := make([]byte, maxMessage), make([]byte, syscall.CmsgSpace(4*maxSockets))
	size, controlSize, _, _, err := c.conn.ReadMsgUnix(packet, control)
	if err != nil {
		return m, err
	}
	headers, _ := syscall.ParseSocketControlMessage(control[:controlSize]) // the kernel wrote them
	for _, header := range headers {
		fds, _ := syscall.ParseUnixRights(&header) // fails for other kinds of header
		for _, fd := range fds {
			m.files = append(m.files, os.NewFile(uintptr(fd), "listener"))
		}
	}
	if err = json.Unmarshal(packet[:size], &m); err == nil && !slices.Contains(steps, m.Step) {
		err = fmt.Errorf("got step %q, not %q", m.Step, steps)
	}
	if err != nil {
		m.closeFiles()
	}
	return m, err
}

// fetchSnapshot asks the active process for its snapshot. That process goes on serving. A paused
// process is waited for without limit, since it could not hand over either.
func fetchSnapshot(ctx context.Context, dir Dir) (Snapshot, error) {
	for attempt := 1; ; attempt++ {
		snapshot, err := requestSnapshot(ctx, dir)
		if !errors.Is(err, os.ErrDeadlineExceeded) || attempt == snapshotAttempts {
			return snapshot, err
		}
	}
}

func requestSnapshot(ctx context.Context, dir Dir) (Snapshot, error) {
	active, err := dialActive(ctx, dir)
	if err != nil {
		return nil, err
	}
	defer active.close()
	defer context.AfterFunc(ctx, active.close)()

	offer, err := active.expect(stepOffer)
	if err != nil {
		return nil, err
	}
	offer.closeFiles()
	_ = active.conn.SetDeadline(time.Now().Add(snapshotTimeout)) // if this fails, so does sending
	if err := active.send(message{Step: stepSnapshot}); err != nil {
		return nil, err
	}
	return active.receiveSnapshot()
}

func (c *connection) sendSnapshot(snapshot Snapshot) error {
	for name, data := range snapshot {
		if err := c.send(message{Step: stepPart, Name: name, Size: len(data)}); err != nil {
			return err
		}
		for packet := range slices.Chunk(data, maxMessage) {
			if _, err := c.conn.Write(packet); err != nil {
				return err
			}
		}
	}
	return c.send(message{Step: stepEnd})
}

func (c *connection) receiveSnapshot() (Snapshot, error) {
	snapshot := Snapshot{}
	for room := maxSnapshot; ; {
		part, err := c.expect(stepPart, stepEnd)
		switch {
		case err != nil:
			return nil, err
		case part.Step == stepEnd:
			return snapshot, nil
		case part.Size < 0 || part.Size > room:
			return nil, fmt.Errorf("the snapshot is over the limit of %d MiB", maxSnapshot>>20)
		}
		room -= part.Size
		snapshot[part.Name] = make([]byte, part.Size)
		if _, err := io.ReadFull(c.conn, snapshot[part.Name]); err != nil {
			return nil, err
		}
	}
}
