package fence

import (
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func TestOnlyTheEarlierReleasesRoutingRulesAreRemoved(t *testing.T) {
	const priority, ciliumTable = 9, 2004
	for _, table := range []int{unix.RT_TABLE_LOCAL, 16980, ciliumTable} {
		rule := netlink.NewRule()
		rule.Priority, rule.Protocol, rule.Table = priority, unix.RTPROT_KERNEL, table
		must(t, netlink.RuleAdd(rule))
		t.Cleanup(func() { _ = netlink.RuleDel(rule) })
	}
	must(t, removeLeftovers())
	rules, err := netlink.RuleList(netlink.FAMILY_V4)
	must(t, err)
	rules = slices.DeleteFunc(rules, func(r netlink.Rule) bool { return r.Priority != priority })
	if len(rules) != 1 || rules[0].Table != ciliumTable {
		t.Errorf("the rules %v are left, want only Cilium's", rules)
	}
}
