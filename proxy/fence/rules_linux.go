package fence

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/proxy/internal/metadata"
)

const (
	inet          = nftables.TableFamilyINet
	loopbackIndex = 1 // in every network namespace
	// noBridgeChain is an empty chain. It records that the kernel has no bridge family,
	// as Azure Linux has none, so that a reader can tell that from a deleted table.
	noBridgeChain = "kernel-lacks-bridge"
)

// bridge is a variable so that a test can stand in for such a kernel.
var bridge = nftables.TableFamilyBridge

// A chain is desired state, or what was read from the kernel.
type chain struct {
	family nftables.TableFamily
	name   string
	// hook is zero for a chain that sees no packets.
	hook  hook
	rules []rule
}

type hook struct {
	kind     nftables.ChainType
	number   nftables.ChainHook
	priority nftables.ChainPriority
	// drops is the chain's policy.
	drops bool
}

type rule struct {
	meaning string
	exprs   []expr.Any
	packets uint64
}

// services lists the TCP ports that are closed to pods.
func services() []netip.AddrPort {
	var all []netip.AddrPort
	for _, addr := range metadata.Addrs() {
		all = append(all, netip.AddrPortFrom(addr, metadata.Port))
	}
	return append(all, metadata.WireServer()...)
}

// wantedChains is the whole of the tables. No rule needs connection tracking, so
// connections that are older than the tables end too.
func wantedChains(withBridge bool) []chain {
	filter := func(number *nftables.ChainHook) hook {
		return hook{kind: nftables.ChainTypeFilter, number: *number, priority: *nftables.ChainPriorityRaw}
	}
	own := newRule("allow what the node sends to itself", expr.VerdictAccept, meta(expr.MetaKeyIIF, binary.NativeEndian.AppendUint32(nil, loopbackIndex)))
	chains := []chain{
		// This comes before any NAT, so an old proxy's DNAT rule never sees a request.
		{inet, "before-nat", filter(nftables.ChainHookPrerouting), append([]rule{own}, dropRules(inet)...)},
		// This catches what a Service or another NAT rule has sent to those addresses.
		{inet, "after-nat", filter(nftables.ChainHookForward), dropRules(inet)},
	}
	if !withBridge {
		return append(chains, chain{family: inet, name: noBridgeChain})
	}
	// Where the uplink is a port of the pods' bridge, their packets can leave without being routed.
	return append(chains, chain{bridge, "bridged", filter(nftables.ChainHookForward), dropRules(bridge)})
}

func dropRules(family nftables.TableFamily) (rules []rule) {
	for _, s := range services() {
		rules = append(rules, newRule(fmt.Sprintf("drop TCP to %s", s), expr.VerdictDrop,
			destination(family, s.Addr()), meta(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP}),
			payload(expr.PayloadBaseTransportHeader, 2, expr.CmpOpEq, binary.BigEndian.AppendUint16(nil, s.Port()))))
	}
	// The first fragment of an IPv4 packet always shows its port. That of an IPv6 packet need not.
	for _, addr := range slices.DeleteFunc(metadata.Addrs(), netip.Addr.Is4) {
		matches := destination(family, addr)
		for _, plain := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_ICMPV6} {
			matches = append(matches, payload(expr.PayloadBaseNetworkHeader, 6, expr.CmpOpNeq, []byte{plain})...)
		}
		rules = append(rules, newRule(fmt.Sprintf("drop packets to %s whose extension headers could hide the port", addr), expr.VerdictDrop, matches))
	}
	return rules
}

// newRule counts what matches, and then gives the verdict.
func newRule(meaning string, verdict expr.VerdictKind, matches ...[]expr.Any) rule {
	return rule{meaning: meaning, exprs: append(slices.Concat(matches...), &expr.Counter{}, &expr.Verdict{Kind: verdict})}
}

func meta(key expr.MetaKey, value []byte) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

func payload(base expr.PayloadBase, offset uint32, op expr.CmpOp, value []byte) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))},
		&expr.Cmp{Op: op, Register: 1, Data: value},
	}
}

// destination matches the IP version, and then the address.
func destination(family nftables.TableFamily, addr netip.Addr) []expr.Any {
	protocol, etherType, offset := byte(unix.NFPROTO_IPV4), uint16(unix.ETH_P_IP), uint32(16)
	if addr.Is6() {
		protocol, etherType, offset = unix.NFPROTO_IPV6, unix.ETH_P_IPV6, 24
	}
	version := meta(expr.MetaKeyNFPROTO, []byte{protocol})
	if family == bridge {
		// Unlike the Ethernet header's type, this sees through one VLAN tag.
		version = meta(expr.MetaKeyPROTOCOL, binary.BigEndian.AppendUint16(nil, etherType))
	}
	return append(version, payload(expr.PayloadBaseNetworkHeader, offset, expr.CmpOpEq, addr.AsSlice())...)
}
