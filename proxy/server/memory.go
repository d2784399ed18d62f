package server

import (
	"bytes"
	"cmp"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// memoryBudget is how much all connections together may take. The manual promises
	// 64 MiB. The rest of that is for the journals, the log's queue, the admin port,
	// and connections that are not counted yet.
	memoryBudget = 44 << 20
	// tenantBudget leaves room for other tenants, whose requests then need not wait for an eviction.
	tenantBudget = memoryBudget - 2<<20
	// When connections use more than scarceMemory, idle connections give up their stacks.
	scarceMemory = memoryBudget / 8
)

// These estimates of memory include the kernel's share and the collector's headroom.
const (
	// idleCost is a socket with a full receive buffer, and a goroutine that waits on it.
	idleCost = 16 << 10
	// stackCost is what answering a request adds to that goroutine's stack.
	stackCost = 12 << 10

	// requestCost is the smallest request, once parsed.
	requestCost = 2 << 10
	// byteCost covers the copies that the parser makes of a long line, to quote it in an error.
	byteCost = 32
	// entryCost is a header, a name in a list of trailers, or a parameter of a query.
	// Each takes an entry in a map, although it can be sent in two bytes.
	entryCost = 320
	// segmentCost is one segment of a path, once the path is split.
	segmentCost = 64

	// packetCost is a reply's header, and what the kernel adds to a reply that it queues.
	packetCost = 1 << 10
	// maxQueued is the most of one reply that the kernel queues: a full send buffer, and one more packet.
	maxQueued = 96 << 10
	// maxAssumedUnsent is how many bytes are assumed to be unsent before the kernel is asked.
	maxAssumedUnsent = 16 << 10
)

var overBudget = overLimit("close connections that are not in use, finish each request, and read each reply",
	"the node's memory for connections is used up, and the caller or its namespace holds the most")

// memoryUse estimates the memory that one connection takes. Each part of a request or
// a reply is reserved in the budget before it is parsed or sent.
type memoryUse struct {
	reserve                func(total int) *providers.Refusal
	stack, request, unsent int
}

func (m *memoryUse) update() *providers.Refusal {
	return m.reserve(idleCost + m.stack + m.request + m.unsent)
}

func (m *memoryUse) beginRequest(received []byte) *providers.Refusal {
	m.stack, m.request = stackCost, requestCost
	return m.addHead(received)
}

func (m *memoryUse) addHead(received []byte) *providers.Refusal {
	count := func(separator string) int { return bytes.Count(received, []byte(separator)) }
	m.request += entryCost*(count("\n")+count(",")+count("&")) + segmentCost*count("/")
	return m.addBytes(received)
}

func (m *memoryUse) addBytes(received []byte) *providers.Refusal {
	m.request += byteCost * len(received)
	return m.update()
}

// addTrailers reserves room for the trailers that may follow a chunked body. net/http
// reads only as many as fit in the read buffer.
func (m *memoryUse) addTrailers() *providers.Refusal {
	m.request += entryCost * readBufferSize / len("a:\r\n")
	return m.update()
}

// addReply counts a reply as unsent until the kernel says that the client has received it, since a
// write succeeds whether or not the client reads.
func (m *memoryUse) addReply(size int, socket interface{ unacknowledged() int }) *providers.Refusal {
	if m.unsent > maxAssumedUnsent {
		m.unsent = 2 * socket.unacknowledged() // the kernel doubles it for its own overhead
	}
	m.unsent += min(size, maxQueued) + packetCost
	m.request += 2 * size // the provider's copy, and the collector's headroom
	return m.update()
}

func (m *memoryUse) endRequest() {
	m.request = 0
	_ = m.update() // a decrease is never refused
}

func (m *memoryUse) dropStack() {
	m.stack = 0
	_ = m.update() // a decrease is never refused
}

// reserve sets the connection's share of the budget. Once the budget is spent, it makes room by
// aborting connections of the tenant that holds the most memory, and there of the peer that holds the
// most. So a quiet pod is always served.
func (c *conn) reserve(total int) *providers.Refusal {
	c.server.peers.findTenant(c.state, total)
	evicted, ok := c.server.peers.reserve(c, total)
	for _, other := range evicted {
		other.abort()
		c.server.recordRefusal(other.state, nil, other.refuse(nil, overBudget))
	}
	if !ok {
		return overBudget
	}
	return nil
}

// reserve reports whether a connection may hold total bytes, and returns the connections that must
// be aborted to make room.
func (t *peerTable) reserve(c *conn, total int) (evicted []*conn, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.evicted {
		return nil, false
	}
	tenant := c.state.tenant.Load()
	for more := total - c.reserved; more > 0 && (t.node.reserved+more > memoryBudget || tenant.reserved+more > tenantBudget); {
		state := t.largestPeer(c.state, more)
		if state == c.state {
			return evicted, false
		}
		var largest *conn
		for other := range t.conns[state] {
			if largest == nil || other.reserved > largest.reserved {
				largest = other
			}
		}
		t.setReserved(largest, 0)
		largest.evicted = true
		evicted = append(evicted, largest)
	}
	t.setReserved(c, total)
	return evicted, true
}

// largestPeer returns the peer that holds the most memory, in the tenant that holds the most. The
// asking peer is taken to hold what it asks for.
func (t *peerTable) largestPeer(asking *peerState, more int) *peerState {
	own := asking.tenant.Load()
	largest, mostOfTenant, mostOfPeer := asking, own.reserved+more, asking.reserved+more
	for state := range t.conns {
		tenant := state.tenant.Load()
		ofTenant := tenant.reserved
		if tenant == own {
			ofTenant += more
		}
		if cmp.Or(ofTenant-mostOfTenant, state.reserved-mostOfPeer) > 0 && state.reserved > 0 {
			largest, mostOfTenant, mostOfPeer = state, ofTenant, state.reserved
		}
	}
	return largest
}

func (t *peerTable) setReserved(c *conn, total int) {
	t.count(c.state, usage{reserved: total - c.reserved})
	c.reserved = total
}
