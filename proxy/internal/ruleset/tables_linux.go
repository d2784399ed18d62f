package ruleset

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Table is an ip, ip6 or inet table of either back end.
type Table struct {
	Family nftables.TableFamily
	Name   string
	// Hooks are the chains that the kernel hands packets to.
	Hooks []Hook

	legacy *legacyTable
}

// Hook is a base chain.
type Hook struct {
	Chain  string
	Number nftables.ChainHook
	NAT    bool
}

// Tables returns the tables that have a base chain and are not dormant.
// A legacy table can only be read whole: unread names those of more than
// legacyLimit bytes, and any other that could not be read.
func Tables(legacyLimit uint32) (tables []*Table, unread []string, err error) {
	if tables, err = nftablesTables(); err != nil {
		return nil, nil, fmt.Errorf("list the nftables chains: %w", err)
	}
	legacy, unread := legacyTables(legacyLimit)
	return append(tables, legacy...), unread, nil
}

// Rules visits a chain's rules in order.
func (t *Table) Rules(chain string, visit func(Rule)) error {
	if t.legacy != nil {
		t.legacy.rules(chain, visit)
		return nil
	}
	return Each(t.Family, t.Name, chain, visit)
}

// Command is the program that manages the table.
func (t *Table) Command() string {
	program := "iptables"
	if t.Family == nftables.TableFamilyIPv6 {
		program = "ip6tables"
	}
	switch {
	case t.legacy != nil:
		return program + "-legacy"
	case t.Family != nftables.TableFamilyINet && slices.Contains([]string{"filter", "nat", "mangle", "raw", "security"}, t.Name) &&
		!slices.ContainsFunc(t.Hooks, func(h Hook) bool { return h.Chain != builtinChains()[h.Number] }):
		return program + "-nft"
	}
	return "nft"
}

// FamilyName is the table's family as nft spells it.
func (t *Table) FamilyName() string {
	switch t.Family {
	case nftables.TableFamilyIPv4:
		return "ip"
	case nftables.TableFamilyIPv6:
		return "ip6"
	}
	return "inet"
}

func (t *Table) String() string {
	if t.Command() == "nft" {
		return fmt.Sprintf("nftables table %s %s", t.FamilyName(), t.Name)
	}
	return fmt.Sprintf("%s table %s", t.Command(), t.Name)
}

func builtinChains() [5]string {
	return [5]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}
}

func request(kind, flags int, family nftables.TableFamily, attrs ...*nl.RtAttr) *nl.NetlinkRequest {
	r := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags)
	r.AddData(&nl.Nfgenmsg{NfgenFamily: uint8(family)})
	for _, attr := range attrs {
		r.AddData(attr)
	}
	return r
}

func text(kind int, s string) *nl.RtAttr { return nl.NewRtAttr(kind, nl.ZeroTerminated(s)) }

// receive streams the replies to a request.
func receive(r *nl.NetlinkRequest, visit func(family nftables.TableFamily, attrs []byte)) error {
	err := r.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		if len(message) >= nl.SizeofNfgenmsg {
			visit(nftables.TableFamily(message[0]), message[nl.SizeofNfgenmsg:])
		}
		return true
	})
	// Any commit marks a dump as interrupted, though few touch what it lists.
	if errors.Is(err, nl.ErrDumpInterrupted) {
		return nil
	}
	return err
}

func nftablesTables() ([]*Table, error) {
	var tables []*Table
	err := receive(request(unix.NFT_MSG_GETTABLE, unix.NLM_F_DUMP, 0), func(family nftables.TableFamily, attrs []byte) {
		t := &Table{Family: family}
		active := family == nftables.TableFamilyIPv4 || family == nftables.TableFamilyIPv6 || family == nftables.TableFamilyINet
		attributes(attrs, func(d *netlink.AttributeDecoder) {
			switch d.Type() {
			case unix.NFTA_TABLE_NAME:
				t.Name = d.String()
			case unix.NFTA_TABLE_FLAGS:
				active = active && d.Uint32()&unix.NFT_TABLE_F_DORMANT == 0
			}
		})
		if active {
			tables = append(tables, t)
		}
	})
	if err != nil {
		return nil, err
	}
	err = receive(request(unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, 0), func(family nftables.TableFamily, attrs []byte) {
		table, hook, isBase := decodeChain(attrs)
		if i := slices.IndexFunc(tables, func(t *Table) bool { return t.Family == family && t.Name == table }); isBase && i >= 0 {
			tables[i].Hooks = append(tables[i].Hooks, hook)
		}
	})
	return slices.DeleteFunc(tables, func(t *Table) bool { return len(t.Hooks) == 0 }), err
}

func decodeChain(attrs []byte) (table string, hook Hook, isBase bool) {
	attributes(attrs, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_CHAIN_TABLE:
			table = d.String()
		case unix.NFTA_CHAIN_NAME:
			hook.Chain = d.String()
		case unix.NFTA_CHAIN_TYPE:
			hook.NAT = d.String() == "nat"
		case unix.NFTA_CHAIN_HOOK:
			attributes(d.Bytes(), func(d *netlink.AttributeDecoder) {
				if d.Type() == unix.NFTA_HOOK_HOOKNUM {
					hook.Number = nftables.ChainHook(d.Uint32())
					isBase = hook.Number <= unix.NF_INET_POST_ROUTING
				}
			})
		}
	})
	return table, hook, isBase
}
