package server

import (
	"bytes"

	"github.com/imds-proxy/imds-proxy/providers"
)

// ReceiveBuffer and SendBuffer are the sizes to set on the listener, which its
// connections inherit and the kernel doubles. Nothing can stop a client from
// filling the first, so the costs below count on its being small.
const (
	ReceiveBuffer = 2 << 10
	SendBuffer    = 16 << 10
)

// What things cost in memory, the kernel's and the collector's headroom included.
const (
	// IdleCost is a socket with a full receive buffer, and a goroutine that waits on it.
	IdleCost = 16 << 10
	// stackCost is what answering a request adds to that goroutine's stack.
	stackCost = 12 << 10

	// requestCost is the least request, once parsed.
	requestCost = 2 << 10
	// byteCost covers the copies that the parser makes of a long line, to quote it in an error.
	byteCost = 32
	// entryCost is a header, a name in a list of trailers, or a parameter of a
	// query. Each takes an entry in a map, for as little as two bytes sent.
	entryCost = 320
	// segmentCost is a segment of a path that is split.
	segmentCost = 64

	// packetCost is what the kernel adds to a reply that it queues, with the reply's header.
	packetCost = 1 << 10
	// trustedQueue is how much may be taken for unsent before the kernel is asked.
	trustedQueue = 16 << 10
)

// memory keeps a connection's account. A part is paid for before it is parsed or sent.
type memory struct {
	hold                   func(bytes int) *providers.Refusal
	stack, request, queued int
}

func (m *memory) report() *providers.Refusal {
	return m.hold(IdleCost + m.stack + m.request + m.queued)
}

func (m *memory) beginRequest(received []byte) *providers.Refusal {
	m.stack, m.request = stackCost, requestCost
	return m.addHead(received)
}

func (m *memory) addHead(received []byte) *providers.Refusal {
	count := func(separator string) int { return bytes.Count(received, []byte(separator)) }
	m.request += entryCost*(count("\n")+count(",")+count("&")) + segmentCost*count("/")
	return m.addBody(received)
}

func (m *memory) addBody(received []byte) *providers.Refusal {
	m.request += byteCost * len(received)
	return m.report()
}

// addTrailers pays for those that may follow a chunked body. net/http reads no
// more of them than fit in the buffer.
func (m *memory) addTrailers() *providers.Refusal {
	m.request += entryCost * readBuffer / len("a:\r\n")
	return m.report()
}

// addReply counts a reply as unsent until the kernel says otherwise, since a
// write succeeds whether or not the client reads.
func (m *memory) addReply(size int, socket Socket) *providers.Refusal {
	if m.queued > trustedQueue {
		m.queued = 2 * socket.Unacknowledged() // as the kernel reckons its overhead
	}
	m.queued += size + packetCost
	m.request += 2 * size // as it was made, and as it is written
	return m.report()
}

func (m *memory) endRequest() {
	m.request = 0
	_ = m.report() // less is never refused
}

func (m *memory) dropStack() {
	m.stack = 0
	_ = m.report() // less is never refused
}
