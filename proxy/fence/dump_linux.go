package fence

import (
	"bytes"
	"errors"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Dump visits the objects that the kernel lists for a request such as NFT_MSG_GETRULE.
// A filter, such as NFTA_RULE_TABLE, maps to the name that the objects must have there.
//
// The nftables library will not do for reading rules. It skips an expression that it
// does not know, and gives up on a whole chain at a rule that it cannot decode. It also
// holds a whole list in memory, and kube-proxy writes chains by the ten thousand.
func Dump(kind int, family nftables.TableFamily, filters map[int]string, visit func(nftables.TableFamily, Attributes)) error {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|kind, unix.NLM_F_DUMP)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: uint8(family)})
	for filter, name := range filters {
		request.AddData(nl.NewRtAttr(filter, nl.ZeroTerminated(name)))
	}
	err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		if len(message) >= nl.SizeofNfgenmsg {
			visit(nftables.TableFamily(message[0]), message[nl.SizeofNfgenmsg:])
		}
		return true
	})
	// Any commit marks a dump as interrupted, though few commits touch what it lists.
	if errors.Is(err, nl.ErrDumpInterrupted) {
		return nil
	}
	return err
}

// Attributes is an encoded list of netlink attributes, or the value of one of them.
// A malformed list reads as empty.
type Attributes []byte

// Get follows a path of attribute types inwards, and returns the value at its end, or nil.
func (a Attributes) Get(path ...uint16) Attributes {
	for _, kind := range path {
		list, _ := netlink.UnmarshalAttributes(a)
		a = nil
		for _, attribute := range list {
			if attribute.Type&nl.NLA_TYPE_MASK == kind {
				a = attribute.Data
			}
		}
	}
	return a
}

// Text is the value as a string, up to its terminating zero.
func (a Attributes) Text() string {
	text, _, _ := bytes.Cut(a, []byte{0})
	return string(text)
}

// Number is the value as a big-endian integer. An absent value is zero.
func (a Attributes) Number() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}

// Expressions yields the name and the data of each expression of a rule, in order.
func (a Attributes) Expressions(yield func(name string, data Attributes) bool) {
	list, _ := netlink.UnmarshalAttributes(a.Get(unix.NFTA_RULE_EXPRESSIONS))
	for _, element := range list {
		expression := Attributes(element.Data)
		if !yield(expression.Get(unix.NFTA_EXPR_NAME).Text(), expression.Get(unix.NFTA_EXPR_DATA)) {
			return
		}
	}
}
