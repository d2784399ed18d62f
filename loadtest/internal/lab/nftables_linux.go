package lab

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// TableName is the name of the proxy's nftables tables, on the node and in pods.
const TableName = "imds-proxy"

// Nftables acts on the namespace's ruleset.
func (n *Namespace) Nftables() *nftables.Conn { return &nftables.Conn{NetNS: n.FD()} }

// EditRules changes the namespace's ruleset in one batch.
func (n *Namespace) EditRules(change func(*nftables.Conn)) {
	n.t.Helper()
	conn := n.Nftables()
	change(conn)
	must(n.t, conn.Flush(), "change the rules of "+n.Name)
}

// AddChain adds a chain with these rules to the namespace's own inet table, which it makes if need be.
func (n *Namespace) AddChain(chain nftables.Chain, rules ...[]expr.Any) {
	n.t.Helper()
	n.EditRules(func(c *nftables.Conn) {
		chain.Table = c.AddTable(&nftables.Table{Name: "own", Family: nftables.TableFamilyINet})
		c.AddChain(&chain)
		for _, rule := range rules {
			c.AddRule(&nftables.Rule{Table: chain.Table, Chain: &chain, Exprs: rule})
		}
	})
}

// OwnTable makes every write of the proxy's table in that family fail with EPERM until
// release is called, by making a table of that name which only our socket may change.
func (n *Namespace) OwnTable(family nftables.TableFamily) (release func()) {
	n.t.Helper()
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: n.FD()})
	must(n.t, err, "open a netfilter socket")
	release = func() { conn.Close() }
	n.t.Cleanup(release)

	const ownerFlag = 2 // NFT_TABLE_F_OWNER, which the nftables package cannot set
	attrs, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte(TableName + "\x00")}, {Type: unix.NFTA_TABLE_FLAGS, Data: []byte{0, 0, 0, ownerFlag}},
	})
	must(n.t, err, "describe a table")
	batch := []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}
	_, err = conn.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: batch},
		{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Create | netlink.Acknowledge},
			Data:   append([]byte{byte(family), 0, 0, 0}, attrs...),
		},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: batch},
	})
	must(n.t, err, "own a table")
	_, err = conn.Receive()
	must(n.t, err, "own a table")
	return release
}
