package server

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	"github.com/imds-proxy/imds-proxy/proxy/broker"
)

const (
	// maxAccounts is how many callers are remembered.
	maxAccounts = 4096
	// maxExcess is how many connections over the limits are read and refused at
	// a time. Any more are turned away unread.
	maxExcess = 64
)

// account is what the server remembers of a caller. None of it decides identity.
type account struct {
	peer broker.Peer
	// requests and accepts are nil if there is no rate limit.
	requests, accepts, refusals *rate.Limiter
	// The lock of accounts guards these.
	connections, bytes int
	journal            journal
}

// accounts is the table of callers, and the count of their connections.
type accounts struct {
	rateLimit int

	mu    sync.Mutex
	byID  *simplelru.LRU[string, *account]
	conns map[*conn]struct{}
	// open and excess count the connections that are within and over the limits.
	open   int
	excess int
	// bytes is what they hold of the budget. It changes only under the lock.
	bytes atomic.Int64
}

func newAccounts(rateLimit int) *accounts {
	byID, _ := simplelru.NewLRU[string, *account](maxAccounts, nil) // fails only on a size under one
	return &accounts{rateLimit: rateLimit, byID: byID, conns: map[*conn]struct{}{}}
}

// join gives a new connection its account, and counts it if there is room.
func (as *accounts) join(c *conn) bool {
	as.mu.Lock()
	defer as.mu.Unlock()
	c.account = as.get(c.peer)
	switch c.excess = overConnections(c.account.connections, as.open); {
	case c.excess == nil:
		c.account.connections++
		as.open++
	case as.excess < maxExcess:
		as.excess++
	default:
		return false
	}
	as.conns[c] = struct{}{}
	return true
}

func (as *accounts) get(peer broker.Peer) *account {
	a, ok := as.byID.Get(peer.ID())
	if !ok {
		a = &account{peer: peer, refusals: rate.NewLimiter(refusalRate, 2*refusalRate)}
		if as.rateLimit > 0 {
			a.requests = rate.NewLimiter(rate.Limit(as.rateLimit), as.rateLimit)
			a.accepts = rate.NewLimiter(rate.Limit(as.rateLimit+spareAccepts), as.rateLimit+spareAccepts)
		}
		as.makeRoom()
		as.byID.Add(peer.ID(), a)
	}
	return a
}

// makeRoom keeps a caller that has connections from being the next to be
// forgotten, which would give it a second allowance.
func (as *accounts) makeRoom() {
	for tries := 0; as.byID.Len() == maxAccounts && tries < maxAccounts; tries++ {
		id, oldest, _ := as.byID.GetOldest()
		if oldest.connections == 0 {
			return
		}
		as.byID.Get(id)
	}
}

func (as *accounts) leave(c *conn) {
	as.mu.Lock()
	defer as.mu.Unlock()
	delete(as.conns, c)
	as.charge(c, 0)
	if c.excess != nil {
		as.excess--
		return
	}
	c.account.connections--
	as.open--
}

// drop forgets a peer, and returns its connections.
func (as *accounts) drop(peer broker.Peer) (open []*conn) {
	as.mu.Lock()
	defer as.mu.Unlock()
	id := peer.ID()
	as.byID.Remove(id)
	for c := range as.conns {
		if c.peer.ID() == id {
			open = append(open, c)
		}
	}
	return open
}

func (as *accounts) connections() int {
	as.mu.Lock()
	defer as.mu.Unlock()
	return as.open
}

func (as *accounts) allConns() []*conn {
	as.mu.Lock()
	defer as.mu.Unlock()
	return slices.Collect(maps.Keys(as.conns))
}

func (as *accounts) find(peer broker.Peer) (*account, bool) {
	as.mu.Lock()
	defer as.mu.Unlock()
	return as.byID.Peek(peer.ID())
}

func (as *accounts) all() []*account {
	as.mu.Lock()
	defer as.mu.Unlock()
	return as.byID.Values()
}
