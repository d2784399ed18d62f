package doctor

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
)

// builtinChains are iptables' names for its base chains, by hook number.
var builtinChains = [...]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// familyNames has the families that doctor reads, as nft spells them.
var familyNames = map[nftables.TableFamily]string{nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6", nftables.TableFamilyINet: "inet"}

// firewall is the node's active tables other than the fence's, whichever tool wrote them.
type firewall struct {
	tables []*table
	// unread says which legacy iptables tables could not be read, and why.
	unread []string
}

// A table belongs to nftables or to legacy iptables.
type table struct {
	family nftables.TableFamily
	name   string
	hooks  []hook
	// legacy is nil for an nftables table.
	legacy *legacyTable
}

// A hook is a base chain, to which the kernel hands packets.
type hook struct {
	chain  string
	number uint64
	nat    bool
}

// A rule holds only what the checks ask about a firewall rule.
type rule struct {
	// handle is zero in a legacy table.
	handle uint64
	// comment contains the rule's comment, among other bytes.
	comment []byte
	jumpsTo string
	// matchesMetadata is whether the rule tests for the metadata address.
	matchesMetadata bool
	// redirects is whether the rule translates addresses.
	redirects bool
}

// readFirewall leaves a legacy table unread if it has more than legacyLimit bytes.
func readFirewall(legacyLimit uint32) (firewall, error) {
	tables, err := readNftables()
	if err != nil {
		return firewall{}, fmt.Errorf("list the nftables chains: %w; run as root with CAP_NET_ADMIN", err)
	}
	legacy, unread := readLegacyTables(legacyLimit)
	return firewall{append(tables, legacy...), unread}, nil
}

// readNftables returns the tables that are not dormant and have a base chain.
func readNftables() (tables []*table, err error) {
	err = fence.Dump(unix.NFT_MSG_GETTABLE, nftables.TableFamilyUnspecified, nil, func(family nftables.TableFamily, attrs fence.Attributes) {
		name, flags := attrs.Get(unix.NFTA_TABLE_NAME).Text(), attrs.Get(unix.NFTA_TABLE_FLAGS).Number()
		if familyNames[family] != "" && name != fence.TableName && flags&unix.NFT_TABLE_F_DORMANT == 0 {
			tables = append(tables, &table{family: family, name: name})
		}
	})
	if err != nil {
		return nil, err
	}
	err = fence.Dump(unix.NFT_MSG_GETCHAIN, nftables.TableFamilyUnspecified, nil, func(family nftables.TableFamily, attrs fence.Attributes) {
		number := attrs.Get(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM)
		if number == nil || number.Number() > unix.NF_INET_POST_ROUTING {
			return
		}
		for _, t := range tables {
			if t.family == family && t.name == attrs.Get(unix.NFTA_CHAIN_TABLE).Text() {
				t.hooks = append(t.hooks, hook{attrs.Get(unix.NFTA_CHAIN_NAME).Text(), number.Number(), attrs.Get(unix.NFTA_CHAIN_TYPE).Text() == "nat"})
			}
		}
	})
	return slices.DeleteFunc(tables, func(t *table) bool { return len(t.hooks) == 0 }), err
}

// tablesWithRule returns the tables of that name in which a rule of the chain passes the test.
func (f firewall) tablesWithRule(name, chain string, test func(rule) bool) (tables []*table) {
	for _, t := range f.tables {
		if t.name != name {
			continue
		}
		if rules, err := t.rules(chain); err == nil && slices.ContainsFunc(rules, test) {
			tables = append(tables, t)
		}
	}
	return tables
}

// rules lists a chain's rules in order. An absent chain has none.
func (t *table) rules(chain string) (rules []rule, err error) {
	if t.legacy != nil {
		return t.legacy.rules(chain), nil
	}
	filters := map[int]string{unix.NFTA_RULE_TABLE: t.name, unix.NFTA_RULE_CHAIN: chain}
	err = fence.Dump(unix.NFT_MSG_GETRULE, t.family, filters, func(_ nftables.TableFamily, attrs fence.Attributes) {
		rules = append(rules, decodeRule(attrs))
	})
	return rules, err
}

func decodeRule(attrs fence.Attributes) rule {
	r := rule{handle: attrs.Get(unix.NFTA_RULE_HANDLE).Number(), comment: attrs.Get(unix.NFTA_RULE_USERDATA)}
	for name, data := range attrs.Expressions {
		switch name {
		case "cmp":
			if data.Get(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_EQ && isMetadataAddr(data.Get(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)) {
				r.matchesMetadata = true
			}
		case "immediate":
			r.jumpsTo = data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CHAIN).Text()
		case "nat", "redir":
			r.redirects = true
		case "match", "target": // the two number their attributes alike
			r.addExtension(data.Get(unix.NFTA_MATCH_NAME).Text(), data.Get(unix.NFTA_MATCH_INFO))
		}
	}
	return r
}

// addExtension takes note of an iptables match or target. info is its C structure.
func (r *rule) addExtension(name string, info []byte) {
	switch name {
	case "comment":
		r.comment = append(r.comment, info...)
	case "DNAT", "REDIRECT":
		r.redirects = true
	}
}

func isMetadataAddr(value []byte) bool {
	return slices.ContainsFunc(providers.MetadataAddrs(), func(addr netip.Addr) bool { return bytes.Equal(value, addr.AsSlice()) })
}

// command is the program that manages the table.
func (t *table) command() string {
	program := "iptables"
	if t.family == nftables.TableFamilyIPv6 {
		program = "ip6tables"
	}
	switch {
	case t.legacy != nil:
		return program + "-legacy"
	case t.family != nftables.TableFamilyINet && slices.Contains([]string{"filter", "nat", "mangle", "raw", "security"}, t.name) &&
		!slices.ContainsFunc(t.hooks, func(h hook) bool { return h.chain != builtinChains[h.number] }):
		return program + "-nft"
	}
	return "nft"
}

func (t *table) String() string {
	if t.command() == "nft" {
		return fmt.Sprintf("nftables table %s %s", familyNames[t.family], t.name)
	}
	return fmt.Sprintf("%s table %s", t.command(), t.name)
}
