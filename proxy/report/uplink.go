package report

import (
	"cmp"
	"fmt"
	"strings"
)

// UplinkGuard describes the program that drops pods' requests at the node's uplinks.
type UplinkGuard struct {
	Uplinks []Uplink `json:"uplinks"`
	// Faults are the differences from what this release would install.
	Faults []string `json:"faults,omitempty"`
	// Counters is nil unless the running proxy reports: only it can read them.
	Counters *UplinkCounters `json:"counters,omitempty"`
}

// String names the guarded uplinks and, where they are known, the counts.
func (g *UplinkGuard) String() string {
	var guarded []string
	for _, uplink := range g.Uplinks {
		if uplink.Attached {
			guarded = append(guarded, uplink.Name)
		}
	}
	text := "uplink guard on " + cmp.Or(strings.Join(guarded, ", "), "no link")
	if c := g.Counters; c != nil {
		text += fmt.Sprintf(": %d dropped, %d of the node's own", c.Dropped, c.Node)
	}
	return text
}

// Uplink is a link by which packets leave the node.
type Uplink struct {
	Name string `json:"name"`
	// Attached is whether the guard is on the link.
	Attached bool `json:"attached"`
	// First is whether it runs before every other program there.
	First bool `json:"first"`
}

// UplinkCounters count what was about to leave the node for the metadata service
// or WireServer. Whatever is not the node's own had passed the table unseen.
type UplinkCounters struct {
	// Node counts the node's own connections, which were let through.
	Node uint64 `json:"node"`
	// Dropped counts everyone else's packets.
	Dropped uint64 `json:"dropped"`
}
