package ruleset

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Rule is a rule as the kernel holds it.
type Rule struct {
	Chain  string
	Handle uint64
	Exprs  []expr.Any
	// Note holds the comment that nft or iptables-nft stored, among other bytes.
	Note []byte
}

// Mentions reports whether the rule's comment holds the text.
func (r Rule) Mentions(text string) bool {
	return bytes.Contains(r.Note, []byte(text)) || slices.ContainsFunc(r.Exprs, func(e expr.Any) bool {
		x, ok := e.(*Extension)
		return ok && x.Name == "comment" && bytes.Contains(x.Info, []byte(text))
	})
}

// Opaque is an expression that is not decoded.
type Opaque struct {
	// Notrack only lends the unexported methods that make this an expr.Any.
	expr.Notrack
	Name string
}

// Extension is an iptables match or target inside an nftables rule.
type Extension struct {
	expr.Notrack
	Name string
	// Info is the extension's C structure.
	Info []byte
}

// Each visits the rules of one chain in order, or of the whole table if chain
// is empty. An absent table or chain has none.
func Each(family nftables.TableFamily, table, chain string, visit func(Rule)) error {
	r := request(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP, family, text(unix.NFTA_RULE_TABLE, table))
	if chain != "" {
		r.AddData(text(unix.NFTA_RULE_CHAIN, chain))
	}
	return receive(r, func(_ nftables.TableFamily, attrs []byte) { visit(decodeRule(family, attrs)) })
}

// attributes visits netlink attributes in network byte order, up to the first
// that is malformed.
func attributes(data []byte, visit func(*netlink.AttributeDecoder)) {
	d, err := netlink.NewAttributeDecoder(data)
	if err != nil {
		return
	}
	d.ByteOrder = binary.BigEndian
	for d.Next() {
		visit(d)
	}
}

func decodeRule(family nftables.TableFamily, data []byte) Rule {
	var r Rule
	attributes(data, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_RULE_CHAIN:
			r.Chain = d.String()
		case unix.NFTA_RULE_HANDLE:
			r.Handle = d.Uint64()
		case unix.NFTA_RULE_USERDATA:
			r.Note = d.Bytes()
		case unix.NFTA_RULE_EXPRESSIONS:
			attributes(d.Bytes(), func(d *netlink.AttributeDecoder) {
				r.Exprs = append(r.Exprs, decodeExpr(byte(family), d.Bytes()))
			})
		}
	})
	return r
}

func decodeExpr(family byte, element []byte) expr.Any {
	var name string
	var data []byte
	attributes(element, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_EXPR_NAME:
			name = d.String()
		case unix.NFTA_EXPR_DATA:
			data = d.Bytes()
		}
	})
	if name == "match" || name == "target" {
		return decodeExtension(data)
	}
	e := blank(name)
	if e == nil || expr.Unmarshal(family, data, e) != nil {
		return &Opaque{Name: name}
	}
	if value, ok := e.(*expr.Immediate); ok && value.Register == unix.NFT_REG_VERDICT {
		return decodeVerdict(nested(data, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT))
	}
	return e
}

func blank(name string) expr.Any {
	switch name {
	case "meta":
		return &expr.Meta{}
	case "payload":
		return &expr.Payload{}
	case "cmp":
		return &expr.Cmp{}
	case "counter":
		return &expr.Counter{}
	case "immediate":
		return &expr.Immediate{}
	case "nat":
		return &expr.NAT{}
	}
	return nil
}

func decodeVerdict(data []byte) *expr.Verdict {
	e := &expr.Verdict{}
	attributes(data, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_VERDICT_CODE:
			e.Kind = expr.VerdictKind(d.Int32())
		case unix.NFTA_VERDICT_CHAIN:
			e.Chain = d.String()
		}
	})
	return e
}

// decodeExtension relies on matches and targets numbering their attributes alike.
func decodeExtension(data []byte) *Extension {
	e := &Extension{}
	attributes(data, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_MATCH_NAME:
			e.Name = d.String()
		case unix.NFTA_MATCH_INFO:
			e.Info = d.Bytes()
		}
	})
	return e
}

// nested returns the value found by following attribute types inwards, or nil.
func nested(data []byte, path ...uint16) []byte {
	for _, kind := range path {
		var value []byte
		attributes(data, func(d *netlink.AttributeDecoder) {
			if d.Type() == kind {
				value = d.Bytes()
			}
		})
		data = value
	}
	return data
}
