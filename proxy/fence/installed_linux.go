package fence

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// FamilyName spells a family as nft does.
func FamilyName(family nftables.TableFamily) string {
	return map[nftables.TableFamily]string{
		inet: "inet", bridge: "bridge", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6",
		nftables.TableFamilyARP: "arp", nftables.TableFamilyNetdev: "netdev",
	}[family]
}

// installed holds the tables and chains that the kernel has under TableName.
type installed struct {
	tables   []*nftables.Table
	chains   []chain
	closedAt time.Time
}

func readInstalled(conn *nftables.Conn) (held installed, err error) {
	if held.tables, err = listTables(conn); err != nil {
		return held, err
	}
	for _, t := range held.tables {
		rules := map[string][]rule{}
		err := Dump(unix.NFT_MSG_GETRULE, t.Family, map[int]string{unix.NFTA_RULE_TABLE: TableName}, func(_ nftables.TableFamily, r Attributes) {
			name := r.Get(unix.NFTA_RULE_CHAIN).Text()
			rules[name] = append(rules[name], decodeRule(t.Family, r))
		})
		if err != nil {
			return held, err
		}
		chains, err := conn.ListChainsOfTableFamily(t.Family)
		if err != nil {
			return held, err
		}
		for _, c := range slices.DeleteFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name != TableName }) {
			found := chain{family: t.Family, name: c.Name, rules: rules[c.Name]}
			if c.Hooknum != nil && c.Priority != nil {
				found.hook = hook{c.Type, *c.Hooknum, *c.Priority, c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop}
			}
			text, isRecord := strings.CutPrefix(c.Name, closedPrefix)
			if millis, err := strconv.ParseInt(text, 10, 64); isRecord && err == nil && found.hook == (hook{}) {
				held.closedAt = time.UnixMilli(millis)
			} else {
				held.chains = append(held.chains, found)
			}
		}
	}
	return held, nil
}

func listTables(conn *nftables.Conn) ([]*nftables.Table, error) {
	all, err := conn.ListTables()
	return slices.DeleteFunc(all, func(t *nftables.Table) bool { return t.Name != TableName }), err
}

// decodeRule keeps the packet count apart from the expressions, so that they can be compared.
func decodeRule(family nftables.TableFamily, attrs Attributes) (r rule) {
	for name, data := range attrs.Expressions {
		e := decodeExpression(family, name, data)
		if counter, ok := e.(*expr.Counter); ok {
			r.packets, e = counter.Packets, &expr.Counter{}
		}
		r.exprs = append(r.exprs, e)
	}
	return r
}

// decodeExpression knows only the expressions that the fence writes. For any other it
// returns nil, which makes the rule differ from every wanted rule.
func decodeExpression(family nftables.TableFamily, name string, data Attributes) (e expr.Any) {
	switch {
	case name == "meta":
		e = &expr.Meta{}
	case name == "payload":
		e = &expr.Payload{}
	case name == "cmp":
		e = &expr.Cmp{}
	case name == "counter":
		e = &expr.Counter{}
	case name == "immediate" && data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT) != nil:
		verdict := data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT)
		return &expr.Verdict{Kind: expr.VerdictKind(int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number())), Chain: verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()}
	}
	if e == nil || expr.Unmarshal(byte(family), data, e) != nil {
		return nil
	}
	return e
}

func (r rule) same(other rule) bool { return reflect.DeepEqual(r.exprs, other.exprs) }

func findChain(chains []chain, family nftables.TableFamily, name string) (chain, bool) {
	if i := slices.IndexFunc(chains, func(c chain) bool { return c.family == family && c.name == name }); i >= 0 {
		return chains[i], true
	}
	return chain{}, false
}

func (held installed) wanted() []chain {
	_, noBridge := findChain(held.chains, inet, noBridgeChain)
	return wantedChains(!noBridge)
}

// differences says how the tables in the kernel differ from the wanted tables.
func (held installed) differences() (differences []string) {
	add := func(family nftables.TableFamily, format string, args ...any) {
		differences = append(differences, fmt.Sprintf("table %s %s: ", FamilyName(family), TableName)+fmt.Sprintf(format, args...))
	}
	want := held.wanted()
	for _, t := range held.tables {
		if !slices.ContainsFunc(want, func(c chain) bool { return c.family == t.Family }) {
			add(t.Family, "it is not needed")
		} else if t.Flags != 0 {
			add(t.Family, "it is dormant, or another process owns it")
		}
	}
	for _, w := range want {
		g, ok := findChain(held.chains, w.family, w.name)
		lacking := slices.IndexFunc(w.rules, func(r rule) bool { return !slices.ContainsFunc(g.rules, r.same) })
		switch {
		case !ok:
			add(w.family, "chain %s is missing", w.name)
		case g.hook != w.hook:
			add(w.family, "chain %s has another hook, priority or policy", w.name)
		case lacking >= 0:
			add(w.family, "chain %s lacks the rule to %s", w.name, w.rules[lacking].meaning)
		case !slices.EqualFunc(w.rules, g.rules, rule.same):
			add(w.family, "chain %s has rules added or moved", w.name)
		}
	}
	for _, g := range held.chains {
		if _, ok := findChain(want, g.family, g.name); !ok {
			add(g.family, "chain %q is not one that this release writes", g.name)
		}
	}
	return differences
}

func inspectTables() (*Report, error) {
	var held installed
	if err := withNftables("read the nftables tables", func(conn *nftables.Conn) (err error) {
		held, err = readInstalled(conn)
		return err
	}); err != nil {
		return nil, err
	}
	r := &Report{Installed: len(held.tables) > 0, Rules: []Rule{}, Faults: []string{}, ClosedAt: held.closedAt}
	if r.Installed {
		r.Faults = append(r.Faults, held.differences()...)
	}
	// A rule is recognised by its expressions, since an edit can keep its comment.
	for _, c := range held.chains {
		want, _ := findChain(held.wanted(), c.family, c.name)
		for _, found := range c.rules {
			meaning := "a rule that this release of imds-proxy did not write"
			if i := slices.IndexFunc(want.rules, found.same); i >= 0 {
				meaning = want.rules[i].meaning
			}
			r.Rules = append(r.Rules, Rule{FamilyName(c.family), c.name, meaning, found.packets})
		}
	}
	return r, nil
}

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
	// Any commit marks a dump as interrupted, though few commits touch the objects that it lists. So
	// that error is ignored.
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
