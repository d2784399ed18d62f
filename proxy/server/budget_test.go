package server

import (
	"testing"
)

func TestOnceTheBudgetIsSpentTheCallerThatHoldsMostPays(t *testing.T) {
	table := newAccounts(0)
	peers := map[string]*pod{"middling": {addr: "m"}, "hog": {addr: "h"}, "quiet": {addr: "q"}}
	open := func(caller string, bytes int) (*conn, []eviction, bool) {
		c := &conn{peer: peers[caller]}
		table.join(c)
		evicted, ok := table.hold(c, bytes)
		return c, evicted, ok
	}
	open("middling", maxHeld*4/10)
	open("hog", maxHeld*2/10)
	largest, _, _ := open("hog", maxHeld*4/10)

	if _, evicted, ok := open("hog", 1000); ok || len(evicted) > 0 {
		t.Errorf("the hog got more (%v), or cost others %d connections", ok, len(evicted))
	}
	_, evicted, ok := open("quiet", 1000)
	if !ok || len(evicted) != 1 || evicted[0].conn != largest {
		t.Errorf("the quiet caller got room (%v) from %v", ok, evicted)
	}
	if _, ok := table.hold(largest, 1); ok {
		t.Error("an evicted connection was charged again")
	}

	for _, c := range table.allConns() {
		table.leave(c)
	}
	for _, a := range table.all() {
		if a.bytes != 0 || table.bytes.Load() != 0 {
			t.Errorf("with no connection, %v holds %d and the node %d", a.peer, a.bytes, table.bytes.Load())
		}
	}
}
