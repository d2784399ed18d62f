package fence

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/proxy/internal/ruleset"
)

// closedPrefix starts the name of an empty chain that records when the tables were
// put on a node that had none. Whoever wrote them may exit before it knows the pods,
// and cannot count on the state directory. So the kernel keeps the time, until a
// proxy has named the pods that are older.
const closedPrefix = "closed-at-"

var familyNames = map[nftables.TableFamily]string{
	inet: "inet", bridge: "bridge", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6",
	nftables.TableFamilyARP: "arp", nftables.TableFamilyNetdev: "netdev",
}

func tableChanges() notifications {
	return notifications{unix.NETLINK_NETFILTER, 1 << (unix.NFNLGRP_NFTABLES - 1), func(messages []byte) bool {
		return bytes.Contains(messages, []byte(TableName+"\x00"))
	}}
}

// tables keeps the nftables tables.
type tables struct {
	// seen is whether this process has found or written any tables.
	seen bool
}

// sync rewrites the tables unless the kernel holds exactly the wanted ones.
func (t *tables) sync(bool) (faults []string, err error) {
	err = withNftables("install the nftables rules", func(conn *nftables.Conn) error {
		got, err := read(conn)
		if err != nil {
			return err
		}
		if faults = got.faults(); len(faults) == 0 {
			return nil
		}
		if !t.seen && len(got.tables) == 0 {
			got.closedAt = time.Now()
		}
		if err = got.replace(conn, wantedChains(true)); !unsupported(err) {
			return err
		}
		// After an error, replies may be left unread on the first connection.
		return withNftables("leave out the bridge table", func(conn *nftables.Conn) error { return got.replace(conn, wantedChains(false)) })
	})
	if err != nil {
		return nil, err
	}
	t.seen = true
	return faults, nil
}

// withNftables runs talk, which must be safe to repeat, on a connection of its own.
// A write can succeed and yet outlast the deadline for its reply: the kernel may
// first have to load modules, or finish another program's transaction.
func withNftables(action string, talk func(*nftables.Conn) error) (err error) {
	for range 3 {
		var conn *nftables.Conn
		conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
			// The library would wait for ever for a reply that the kernel left out.
			return c.SetDeadline(time.Now().Add(10 * time.Second))
		}))
		if err == nil {
			err = talk(conn)
			_ = conn.CloseLasting()
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	// The first error of a transaction is the cause of the others.
	for joined := (interface{ Unwrap() []error })(nil); errors.As(err, &joined); {
		err = joined.Unwrap()[0]
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrPermission):
		return fmt.Errorf("%s: %w: run as root with CAP_NET_ADMIN, in the node's network namespace", action, err)
	case unsupported(err):
		return fmt.Errorf("%s: %w: the kernel must have nf_tables, with its inet family", action, err)
	}
	return fmt.Errorf("%s: %w", action, err)
}

func unsupported(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EPROTONOSUPPORT)
}

// installed is what the kernel holds under TableName.
type installed struct {
	tables   []*nftables.Table
	chains   []chain
	closedAt time.Time
}

func listTables(conn *nftables.Conn) ([]*nftables.Table, error) {
	all, err := conn.ListTables()
	return slices.DeleteFunc(all, func(t *nftables.Table) bool { return t.Name != TableName }), err
}

func read(conn *nftables.Conn) (got installed, err error) {
	if got.tables, err = listTables(conn); err != nil {
		return got, err
	}
	for _, t := range got.tables {
		rules := map[string][]rule{}
		if err := ruleset.Each(t.Family, TableName, "", func(r ruleset.Rule) { rules[r.Chain] = append(rules[r.Chain], ruleOf(r.Exprs)) }); err != nil {
			return got, err
		}
		chains, err := conn.ListChainsOfTableFamily(t.Family)
		if err != nil {
			return got, err
		}
		for _, c := range slices.DeleteFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name != TableName }) {
			found := chain{family: t.Family, name: c.Name, rules: rules[c.Name]}
			if c.Hooknum != nil && c.Priority != nil {
				found.hook = hook{c.Type, *c.Hooknum, *c.Priority, c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop}
			}
			text, isRecord := strings.CutPrefix(c.Name, closedPrefix)
			if millis, err := strconv.ParseInt(text, 10, 64); isRecord && err == nil && found.hook == (hook{}) {
				got.closedAt = time.UnixMilli(millis)
			} else {
				got.chains = append(got.chains, found)
			}
		}
	}
	return got, nil
}

// ruleOf moves the count out of the expressions, so that they can be compared.
func ruleOf(exprs []expr.Any) rule {
	r := rule{exprs: exprs}
	for _, e := range exprs {
		if counter, ok := e.(*expr.Counter); ok {
			r.packets, *counter = counter.Packets, expr.Counter{}
		}
	}
	return r
}

func (r rule) same(other rule) bool { return reflect.DeepEqual(r.exprs, other.exprs) }

func find(chains []chain, family nftables.TableFamily, name string) (chain, bool) {
	if i := slices.IndexFunc(chains, func(c chain) bool { return c.family == family && c.name == name }); i >= 0 {
		return chains[i], true
	}
	return chain{}, false
}

func (got installed) wanted() []chain {
	_, noBridge := find(got.chains, inet, noBridgeChain)
	return wantedChains(!noBridge)
}

// faults says how the tables in the kernel depart from the wanted ones.
func (got installed) faults() (faults []string) {
	add := func(family nftables.TableFamily, format string, args ...any) {
		faults = append(faults, fmt.Sprintf("table %s %s: ", familyNames[family], TableName)+fmt.Sprintf(format, args...))
	}
	want := got.wanted()
	for _, t := range got.tables {
		if !slices.ContainsFunc(want, func(c chain) bool { return c.family == t.Family }) {
			add(t.Family, "it is not needed")
		} else if t.Flags != 0 {
			add(t.Family, "it is dormant, or another process owns it")
		}
	}
	for _, w := range want {
		g, ok := find(got.chains, w.family, w.name)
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
	for _, g := range got.chains {
		if _, ok := find(want, g.family, g.name); !ok {
			add(g.family, "chain %q is not one that this release writes", g.name)
		}
	}
	return faults
}

// replace swaps the tables in one transaction, so that no packet finds the node open.
func (got installed) replace(conn *nftables.Conn, chains []chain) error {
	if !got.closedAt.IsZero() {
		chains = append(chains, chain{family: inet, name: fmt.Sprint(closedPrefix, got.closedAt.UnixMilli())})
	}
	// Every table goes first, also one that another process has written since it was read.
	for _, t := range got.tables {
		queueDelete(conn, t.Family)
	}
	for _, c := range chains {
		queueDelete(conn, c.family)
	}
	for _, c := range chains {
		added := &nftables.Chain{Table: conn.AddTable(&nftables.Table{Name: TableName, Family: c.family}), Name: c.name}
		if c.hook != (hook{}) {
			added.Type, added.Hooknum, added.Priority = c.hook.kind, &c.hook.number, &c.hook.priority
		}
		conn.AddChain(added)
		for _, r := range c.rules {
			conn.AddRule(&nftables.Rule{Table: added.Table, Chain: added, Exprs: r.exprs, UserData: userdata.AppendString(nil, userdata.TypeComment, r.meaning)})
		}
	}
	return conn.Flush()
}

// queueDelete adds the table first, since deleting an absent table is an error.
func queueDelete(conn *nftables.Conn, family nftables.TableFamily) {
	conn.DelTable(conn.AddTable(&nftables.Table{Name: TableName, Family: family}))
}

func deleteTables() error {
	return withNftables("delete the nftables tables", func(conn *nftables.Conn) error {
		found, err := listTables(conn)
		if err != nil {
			return err
		}
		return installed{tables: found}.replace(conn, nil)
	})
}

// IsBeingRepaired reports whether some proxy is repairing the tables, whatever its state
// directory. It adds an empty chain, which opens nothing, and sees whether that stays.
func IsBeingRepaired() (kept bool) {
	trial := &nftables.Chain{Table: &nftables.Table{Name: TableName, Family: inet}, Name: "about-to-be-removed"}
	// Tables that cannot be written are not being repaired either.
	_ = withNftables("try the nftables tables", func(conn *nftables.Conn) error {
		conn.AddChain(trial)
		if err := conn.Flush(); err != nil {
			return err
		}
		time.Sleep(20 * pace)
		conn.DelChain(trial)
		kept = errors.Is(conn.Flush(), unix.ENOENT)
		return nil
	})
	return kept
}

// DeleteClosedAt takes Report.ClosedAt out of the kernel.
func DeleteClosedAt() error {
	return withNftables("delete the record of when the node was closed", func(conn *nftables.Conn) error {
		got, err := read(conn)
		if err != nil || got.closedAt.IsZero() {
			return err
		}
		conn.DelChain(&nftables.Chain{Table: &nftables.Table{Name: TableName, Family: inet}, Name: fmt.Sprint(closedPrefix, got.closedAt.UnixMilli())})
		return conn.Flush()
	})
}

func inspectTables() (*Report, error) {
	var got installed
	if err := withNftables("read the nftables tables", func(conn *nftables.Conn) (err error) {
		got, err = read(conn)
		return err
	}); err != nil {
		return nil, err
	}
	r := &Report{Installed: len(got.tables) > 0, Rules: []Rule{}, Faults: []string{}, ClosedAt: got.closedAt}
	if r.Installed {
		r.Faults = append(r.Faults, got.faults()...)
	}
	// A rule is described by what it does, since an edit can keep its comment.
	for _, c := range got.chains {
		want, _ := find(got.wanted(), c.family, c.name)
		for _, found := range c.rules {
			meaning := "a rule that this release of imds-proxy did not write"
			if i := slices.IndexFunc(want.rules, found.same); i >= 0 {
				meaning = want.rules[i].meaning
			}
			r.Rules = append(r.Rules, Rule{familyNames[c.family], c.name, meaning, found.packets})
		}
	}
	return r, nil
}
