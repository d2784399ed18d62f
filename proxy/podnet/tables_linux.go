package podnet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	tableName       = "imds-proxy"
	nestedTableName = tableName + "-nested"

	// steerPriority is ahead of connection tracking and NAT. Otherwise a mesh's sidecar
	// would take a neighbour's request, and repeat it from inside the pod.
	steerPriority = -450
	// nestedPriority is the earliest at which the kernel allows NAT.
	nestedPriority = -199

	loopbackIndex = 1 // in every network namespace
)

// match is a part of a rule.
type match = []expr.Any

func equals(load expr.Any, value []byte) match {
	return match{load, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

func meta(key expr.MetaKey, value []byte) match {
	return equals(&expr.Meta{Key: key, Register: 1}, value)
}

func header(base expr.PayloadBase, offset int, value []byte) match {
	return equals(&expr.Payload{DestRegister: 1, Base: base, Offset: uint32(offset), Len: uint32(len(value))}, value)
}

func portBytes(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

// family holds the values that differ between IPv4 and IPv6.
type family struct {
	addr netip.Addr
	// protocol is the address family, which has the same number in nftables and in sockets.
	protocol byte
	// sourceOffset is where the header has the source address. The destination follows.
	sourceOffset int
	loopback     netip.Addr
}

var families = []family{
	{providers.MetadataAddrs()[0], unix.AF_INET, 12, netip.AddrFrom4([4]byte{127, 0, 0, 1})},
	{providers.MetadataAddrs()[1], unix.AF_INET6, 8, netip.IPv6Loopback()},
}

func (f family) table(name string) *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamily(f.protocol), Name: name}
}

// toMetadata tests the address first, since nearly all of a pod's packets fail that test.
func (f family) toMetadata() match {
	addr := f.addr.AsSlice()
	return slices.Concat(header(expr.PayloadBaseNetworkHeader, f.sourceOffset+len(addr), addr),
		meta(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP}), header(expr.PayloadBaseTransportHeader, 2, portBytes(providers.MetadataPort)))
}

func fromBridge() match {
	const iifKind = 26 // NFT_META_IIFKIND
	return meta(iifKind, []byte("bridge\x00"))
}

// queueSteering queues the rules that hand the pod's own requests to the listener at a port, and
// that reset all other requests. The rules use no NAT, which would turn connection tracking on for
// all of the pod's traffic. If nestedPort is not zero, requests from the pod's bridges go to that
// port.
func (f family) queueSteering(c *nftables.Conn, port, nestedPort uint16) {
	// The chains are kept, and only their rules are replaced. If the chains were replaced, a packet
	// could meet the new chain before it is filled and the old chain after it is emptied.
	table := c.AddTable(f.table(tableName))
	c.FlushTable(table)
	hook := c.AddChain(&nftables.Chain{Table: table, Name: "prerouting", Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRef(steerPriority)})
	steer := c.AddChain(&nftables.Chain{Table: table, Name: "steer"})
	add := func(chain *nftables.Chain, parts ...match) {
		c.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: slices.Concat(parts...)})
	}
	accept := match{&expr.Verdict{Kind: expr.VerdictAccept}}
	fromPod := meta(expr.MetaKeyIIF, binary.NativeEndian.AppendUint32(nil, loopbackIndex))

	// Every packet of the pod passes the hook, so its chain is kept as short as possible.
	add(hook, f.toMetadata(), match{&expr.Verdict{Kind: expr.VerdictGoto, Chain: steer.Name}})
	if f.addr.Is6() {
		// A mesh's sidecar that was sent the IPv4-mapped form of the address would dial the IPv4 address,
		// so that form is dropped.
		mapped := providers.MetadataAddrs()[0].As16()
		add(hook, header(expr.PayloadBaseNetworkHeader, f.sourceOffset+len(mapped), mapped[:]), match{&expr.Verdict{Kind: expr.VerdictDrop}})
	}
	// A pod may have the address itself, for an emulator of its own. Its requests then come
	// from that address too, and are left alone.
	add(steer, fromPod, header(expr.PayloadBaseNetworkHeader, f.sourceOffset, f.addr.AsSlice()), accept)
	// With no listener this rule does not match, so a pod is refused at once while the proxy is down.
	add(steer, fromPod, match{
		&expr.Immediate{Register: 1, Data: f.addr.AsSlice()}, &expr.Immediate{Register: 2, Data: portBytes(port)},
		&expr.TProxy{Family: f.protocol, TableFamily: f.protocol, RegAddr: 1, RegPort: 2},
	}, accept)
	if nestedPort == 0 {
		queueDelete(c, f.table(nestedTableName))
	} else {
		// Bridge netfilter undoes tproxy, so nested containers do need NAT.
		add(steer, fromBridge(), accept)
		nested := c.AddTable(f.table(nestedTableName))
		c.FlushTable(nested)
		add(c.AddChain(&nftables.Chain{Table: nested, Name: "prerouting", Type: nftables.ChainTypeNAT,
			Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRef(nestedPriority)}),
			f.toMetadata(), fromBridge(), match{&expr.Immediate{Register: 1, Data: portBytes(nestedPort)}, &expr.Redir{RegisterProtoMin: 1}})
	}
	add(steer, match{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
}

// queueDelete queues the deletion of a table. It adds the table first, since deleting a missing
// table is an error.
func queueDelete(c *nftables.Conn, table *nftables.Table) {
	c.AddTable(table)
	c.DelTable(table)
}

// withTables calls use with a connection to the thread's namespace, and with that
// connection's netlink address.
func withTables(use func(c *nftables.Conn, sender uint32) error) error {
	var sender uint32
	c, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		raw, err := socket.SyscallConn()
		if err != nil {
			return err
		}
		return raw.Control(func(fd uintptr) {
			name, _ := unix.Getsockname(int(fd))
			if addr, ok := name.(*unix.SockaddrNetlink); ok {
				sender = addr.Pid
			}
		})
	}))
	if err == nil {
		defer closeLater(func() { _ = c.CloseLasting() })
		err = use(c, sender)
	}
	// The first of a transaction's errors is the cause of the others.
	var joined interface{ Unwrap() []error }
	for errors.As(err, &joined) {
		err = joined.Unwrap()[0]
	}
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, unix.EPROTONOSUPPORT):
		return fmt.Errorf("write nftables rules: %w; the kernel needs the modules nf_tables, nft_tproxy, nft_reject_ipv4 and nft_reject_ipv6, and nft_redir for nestedContainers", err)
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("write nftables rules: %w; the proxy needs the capability NET_ADMIN, and the pod must not own a table named %s", err, tableName)
	case err != nil:
		return fmt.Errorf("write nftables rules: %w", err)
	}
	return nil
}

// closing holds the nftables sockets that are yet to be closed. Closing such a socket blocks for an
// RCU grace period in the kernel, and a new pod cannot wait that long.
var closing struct {
	sync.Mutex
	queue []func()
}

// closeLater uses one goroutine for all sockets, since each blocked close takes a thread.
func closeLater(closeSocket func()) {
	closing.Lock()
	defer closing.Unlock()
	if closing.queue = append(closing.queue, closeSocket); len(closing.queue) > 1 {
		return
	}
	go func() {
		closing.Lock()
		defer closing.Unlock()
		for ; len(closing.queue) > 0; closing.queue = closing.queue[1:] {
			next := closing.queue[0]
			closing.Unlock()
			next()
			closing.Lock()
		}
		closing.queue = nil
	}()
}
