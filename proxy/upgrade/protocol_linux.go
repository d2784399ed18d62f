package upgrade

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
)

// The protocol is spoken between releases: one JSON message a packet. The active
// process sends an offer, which lists the versions that it speaks. Its successor
// claims the sockets, it releases them, and the successor says that it serves.
//
// If the offer says so, a snapshot may be asked for in place of the claim. Each
// of its parts is a message, and then packets of bare bytes. A last message ends it.
const (
	version = 2
	// Version 1 has the same messages, but its process answers pods on the node, and cannot
	// serve a pod that has been entered. So it is offered only by a process that serves none.
	nodeListenerVersion = 1

	network = "unixpacket"

	stepOffer    = "offer"
	stepClaim    = "claim"
	stepReleased = "released"
	stepServing  = "serving"
	stepSnapshot = "snapshot"
	stepPart     = "part"
	stepEnd      = "end"

	maxMessage = 16 << 10
	maxSockets = 253 // the kernel's limit for one message
)

type message struct {
	Step     string `json:"step"`
	Versions []int  `json:"versions,omitempty"`
	// Addrs names an offer's descriptors, in order, or those that a claim shares.
	Addrs []netip.AddrPort `json:"addrs,omitempty"`
	// Snapshot, in an offer, says that one may be asked for.
	Snapshot bool `json:"snapshot,omitempty"`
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

// peer is a connection to another process. A nil peer is one that has gone.
type peer struct{ conn *net.UnixConn }

func (p *peer) close() {
	if p != nil {
		_ = p.conn.Close()
	}
}

func (p *peer) send(m message, fds ...int) error {
	if p == nil {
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
	_, _, err = p.conn.WriteMsgUnix(packet, rights, nil)
	return err
}

// offer sends the listeners' descriptors. It does not go through File, which
// would make the shared sockets blocking for both processes.
func (p *peer) offer(offered sockets, cfg Config) error {
	m := message{Step: stepOffer, Versions: []int{version}, Snapshot: cfg.Snapshot != nil}
	if !cfg.ServesPods {
		m.Versions = append(m.Versions, nodeListenerVersion)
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
	return p.send(m, fds...)
}

// expect waits for the next message, which must be of one of the given steps.
func (p *peer) expect(steps ...string) (message, error) {
	var m message
	packet, control := make([]byte, maxMessage), make([]byte, syscall.CmsgSpace(4*maxSockets))
	size, controlSize, _, _, err := p.conn.ReadMsgUnix(packet, control)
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

// awaitEnd returns when the other process has closed the connection, or died.
func (p *peer) awaitEnd() {
	for scrap := make([]byte, 1); ; {
		if _, err := p.conn.Read(scrap); err != nil {
			return
		}
	}
}

func isClosed(err error) bool { return errors.Is(err, net.ErrClosed) }
