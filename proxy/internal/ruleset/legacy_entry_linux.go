package ruleset

import (
	"encoding/binary"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// entryLayout locates the fields of struct ipt_entry or ip6t_entry. Both start with
// the source and the destination address.
type entryLayout struct {
	addrSize, invertedAt, offsetsAt, size int
}

func layoutOf(family nftables.TableFamily) entryLayout {
	if family == nftables.TableFamilyIPv6 {
		return entryLayout{addrSize: 16, invertedAt: 132, offsetsAt: 140, size: 168}
	}
	return entryLayout{addrSize: 4, invertedAt: 83, offsetsAt: 88, size: 112}
}

type entry struct {
	head, matches []byte
	target        *Extension
	size          int
}

func (l *legacyTable) entryAt(offset int) (entry, bool) {
	if offset < 0 || offset > len(l.blob)-l.layout.size {
		return entry{}, false
	}
	data := l.blob[offset:]
	targetAt := int(binary.NativeEndian.Uint16(data[l.layout.offsetsAt:]))
	size := int(binary.NativeEndian.Uint16(data[l.layout.offsetsAt+2:]))
	if targetAt < l.layout.size || size < targetAt || size > len(data) {
		return entry{}, false
	}
	target, _ := cutExtension(data[targetAt:size])
	if target == nil {
		return entry{}, false
	}
	return entry{data[:l.layout.size], data[l.layout.size:targetAt], target, size}, true
}

// cutExtension splits off a struct xt_entry_match or xt_entry_target.
func cutExtension(data []byte) (first *Extension, rest []byte) {
	const header = 32
	if len(data) < header {
		return nil, nil
	}
	size := int(binary.NativeEndian.Uint16(data))
	if size < header || size > len(data) {
		return nil, nil
	}
	return &Extension{Name: cString(data[2 : header-1]), Info: data[header:size]}, data[size:]
}

// translate gives the comparison with the destination, the matches, and the target or jump.
func (l *legacyTable) translate(e entry) []expr.Any {
	const invertDestination = 0x10
	destination := &expr.Cmp{Op: expr.CmpOpEq, Data: e.head[l.layout.addrSize:][:l.layout.addrSize]}
	if e.head[l.layout.invertedAt]&invertDestination != 0 {
		destination.Op = expr.CmpOpNeq
	}
	exprs := []expr.Any{destination}
	for match, rest := cutExtension(e.matches); match != nil; match, rest = cutExtension(rest) {
		exprs = append(exprs, match)
	}
	// The standard target has no name, and holds a verdict or the offset of a chain.
	if e.target.Name != "" || len(e.target.Info) < 4 {
		return append(exprs, e.target)
	}
	if chain, jumps := l.names[int(int32(binary.NativeEndian.Uint32(e.target.Info)))]; jumps {
		return append(exprs, &expr.Verdict{Kind: expr.VerdictJump, Chain: chain})
	}
	return exprs
}
