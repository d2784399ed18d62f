package doctor

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strconv"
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
	if got := decodeRule(encodeRule(t, &expr.Byteorder{Len: 4, Size: 4}, &expr.Redir{})); !got.redirects {
		t.Errorf("got %+v", got)
	}
}

func FuzzDecodeRule(f *testing.F) {
	f.Add(encodeRule(f, &expr.Ct{Register: 1}, &expr.Cmp{Register: 1, Data: []byte{1}}, &expr.Verdict{Kind: expr.VerdictDrop}))
	f.Add(encodeRule(f, &expr.Payload{DestRegister: 1, Len: 4}, &expr.Lookup{SetName: "s"}, &expr.NAT{}))
	f.Fuzz(func(t *testing.T, data []byte) {
		if r := decodeRule(data); r.matchesMetadata && !bytes.Contains(data, []byte{169, 254, 169, 254}) && !bytes.Contains(data, []byte{0xfd, 0, 0x0e, 0xc2}) {
			t.Error("the rule matches an address that it does not name")
		}
	})
}

// encodeEntry is a rule with no match.
func encodeEntry(target string, info []byte) []byte {
	e := append(make([]byte, entryHeaderSize+extensionHeaderSize), info...)
	binary.NativeEndian.PutUint16(e[nextOffsetAt:], uint16(len(e)))
	binary.NativeEndian.PutUint16(e[entryHeaderSize:], uint16(len(e)-entryHeaderSize))
	copy(e[entryHeaderSize+2:], target)
	return e
}

func TestALegacyTableIsReadChainByChain(t *testing.T) {
	policy, redirect := encodeEntry("", nil), encodeEntry("DNAT", nil)
	copy(redirect[destinationAt:], []byte{169, 254, 169, 254})
	inverted := slices.Clone(redirect)
	inverted[invertFlagsAt] = invertDestination
	start := func(name string) []byte { return encodeEntry("ERROR", []byte(name)) }
	entries := slices.Concat(
		redirect, policy, // PREROUTING
		redirect, policy, // OUTPUT
		start(aadChain), inverted, redirect, start("other"), redirect, start(kubeProxyChain), redirect, start("ERROR"))

	var got []string
	for _, c := range parseLegacyTable("nat", legacyInfo{End: [5]uint32{uint32(len(redirect))}}, entries) {
		got = append(got, c.name)
		for _, r := range c.rules {
			got = append(got, strconv.FormatBool(r.matchesMetadata && r.redirects))
		}
	}
	if want := []string{"PREROUTING", "true", aadChain, "false", "true"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func FuzzParseLegacy(f *testing.F) {
	policy := encodeEntry("", nil)
	f.Add(slices.Concat(policy, policy, encodeEntry("ERROR", []byte(aadChain)), policy, encodeEntry("ERROR", []byte("ERROR"))), uint32(0))
	f.Fuzz(func(t *testing.T, entries []byte, end uint32) {
		for _, c := range parseLegacyTable("nat", legacyInfo{End: [5]uint32{end}}, entries) {
			if len(c.rules) > len(entries)/entryHeaderSize {
				t.Fatalf("%s has more rules than fit", c)
			}
		}
	})
}
