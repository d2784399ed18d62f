package doctor

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// What the real tools write is read in loadtest/e2e/network.

func encodeRule(t testing.TB, exprs ...expr.Any) []byte {
	list := netlink.NewAttributeEncoder()
	for _, e := range exprs {
		list.Do(unix.NFTA_LIST_ELEM, func() ([]byte, error) { return expr.Marshal(unix.NFPROTO_INET, e) })
	}
	rule := netlink.NewAttributeEncoder()
	rule.Do(unix.NFTA_RULE_EXPRESSIONS, list.Encode)
	data, err := rule.Encode()
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestARuleIsReadPastAnUnknownExpression(t *testing.T) {
	got := decodeRule(encodeRule(t, &expr.Byteorder{Len: 4, Size: 4}, &expr.Verdict{Kind: expr.VerdictJump, Chain: "next"}))
	if got.jumpsTo != "next" {
		t.Errorf("got %+v", got)
	}
}

func FuzzDecodeRule(f *testing.F) {
	f.Add(encodeRule(f, &expr.Ct{Register: 1}, &expr.Cmp{Register: 1, Data: []byte{1}}, &expr.Verdict{Kind: expr.VerdictDrop}))
	f.Add(encodeRule(f, &expr.Payload{DestRegister: 1, Len: 4}, &expr.Lookup{SetName: "s"}, &expr.NAT{}))
	f.Fuzz(func(t *testing.T, data []byte) {
		if r := decodeRule(data); !bytes.Contains(data, []byte(r.jumpsTo)) {
			t.Errorf("the rule jumps to %q, which it does not name", r.jumpsTo)
		}
	})
}

// encodeEntry is an IPv4 rule with no match.
func encodeEntry(target string, info []byte) []byte {
	l := legacyFamilies[0]
	e := append(make([]byte, l.entrySize+32), info...)
	binary.NativeEndian.PutUint16(e[l.offsetsAt:], uint16(l.entrySize))
	binary.NativeEndian.PutUint16(e[l.offsetsAt+2:], uint16(len(e)))
	binary.NativeEndian.PutUint16(e[l.entrySize:], uint16(len(e)-l.entrySize))
	copy(e[l.entrySize+2:], target)
	return e
}

func TestALegacyTableIsReadChainByChain(t *testing.T) {
	drop, name := encodeEntry("", []byte{0xff, 0xff, 0xff, 0xff}), encodeEntry("ERROR", []byte("mine"))
	jump := encodeEntry("", binary.NativeEndian.AppendUint32(nil, uint32(2*len(drop)+len(name))))
	redirect := encodeEntry("DNAT", nil)
	copy(redirect[4:], []byte{169, 254, 169, 254})
	inverted := slices.Clone(redirect)
	inverted[legacyFamilies[0].invertedAt] = 0x10
	blob := slices.Concat(jump, drop, name, inverted, redirect, drop, encodeEntry("ERROR", []byte("ERROR")))

	got, err := findLeftovers(firewall{tables: []*table{legacyFamilies[0].parse("nat", legacyInfo{ValidHooks: 1}, blob)}})
	if err != nil || len(got) != 0 {
		t.Errorf("a chain that no older tool writes gave %v, %v", got, err)
	}
	legacy := legacyFamilies[0].parse("nat", legacyInfo{ValidHooks: 1}, blob).legacy
	if rules := legacy.rules("PREROUTING"); rules[0].jumpsTo != "mine" || rules[1].jumpsTo != "" {
		t.Errorf("PREROUTING has %+v", rules)
	}
	if rules := legacy.rules("mine"); rules[0].matchesMetadata || !rules[1].matchesMetadata || !rules[1].redirects {
		t.Errorf("the user's chain has %+v", rules)
	}
}

func FuzzParseLegacy(f *testing.F) {
	drop := encodeEntry("", []byte{0xff, 0xff, 0xff, 0xff})
	f.Add(slices.Concat(drop, drop, encodeEntry("ERROR", []byte("mine")), drop, drop, encodeEntry("ERROR", []byte("ERROR"))), uint32(0))
	f.Fuzz(func(t *testing.T, blob []byte, start uint32) {
		for _, family := range legacyFamilies {
			table := family.parse("filter", legacyInfo{ValidHooks: 2, Start: [5]uint32{1: start}}, blob).legacy
			for _, chain := range table.chainAt {
				if len(table.rules(chain)) > len(blob)/family.entrySize {
					t.Fatalf("chain %q has more rules than fit", chain)
				}
			}
		}
	})
}
