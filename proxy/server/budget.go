package server

import (
	"cmp"
	"net/http"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// maxHeld is the memory that all connections together may take, as http1
	// reckons it. The rest of the promised 64 MiB is for the journals, the log's
	// queue, the admin port, and connections that are yet to be counted.
	maxHeld = 44 << 20
	// crowdedAt is where idle connections start to give up their stacks.
	crowdedAt = maxHeld / 8
)

var overBudget = &providers.Refusal{
	Reason: providers.ReasonLimit, Status: http.StatusTooManyRequests, RetryAfter: time.Second,
	Message: "the node's memory for connections is used up, and the caller holds the most",
	Fix:     "close connections that are not in use, finish each request, and read each reply",
}

// Hold is part of http1.Handler. Once the budget is spent, room is made at the
// expense of whichever caller holds the most, so a quiet one is always served.
func (c *conn) Hold(bytes int) *providers.Refusal {
	evicted, ok := c.server.accounts.hold(c, bytes)
	for _, e := range evicted {
		e.conn.abort()
		c.server.count(e.account, c.server.cfg.Broker.Refuse(nil, e.conn.peer, overBudget), "")
	}
	if !ok {
		return overBudget
	}
	return nil
}

// eviction is a connection that must be aborted, and whose it was.
type eviction struct {
	conn    *conn
	account *account
}

// hold sets a connection's part of the budget, and reports whether it could.
func (as *accounts) hold(c *conn, bytes int) (evicted []eviction, ok bool) {
	as.mu.Lock()
	defer as.mu.Unlock()
	if c.evicted {
		return nil, false
	}
	for more := bytes - c.held; more > 0 && int(as.bytes.Load())+more > maxHeld; {
		largest := as.largest()
		if largest == nil || largest.account.bytes <= c.account.bytes+more {
			return evicted, false
		}
		as.charge(largest, 0)
		largest.evicted = true
		evicted = append(evicted, eviction{largest, largest.account})
	}
	as.charge(c, bytes)
	return evicted, true
}

// largest returns the largest connection of the caller that holds the most.
func (as *accounts) largest() (largest *conn) {
	for c := range as.conns {
		if largest == nil || cmp.Or(c.account.bytes-largest.account.bytes, c.held-largest.held) > 0 {
			largest = c
		}
	}
	return largest
}

func (as *accounts) charge(c *conn, bytes int) {
	as.bytes.Add(int64(bytes - c.held))
	c.account.bytes += bytes - c.held
	c.held = bytes
}

func (as *accounts) crowded() bool { return as.bytes.Load() > crowdedAt }
