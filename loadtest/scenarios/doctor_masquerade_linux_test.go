package scenarios

import (
	"net/netip"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// networkMasquerade rewrites the source of all that passes the hook.
func networkMasquerade(t *testing.T, l *lab.Lab, hook *nftables.ChainHook, to string) {
	networkEditRules(t, l, func(c *nftables.Conn) {
		table := c.AddTable(&nftables.Table{Name: "site", Family: nftables.TableFamilyIPv4})
		chain := c.AddChain(&nftables.Chain{Table: table, Name: "hide", Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: nftables.ChainPriorityNATSource})
		c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Immediate{Register: 1, Data: netip.MustParseAddr(to).AsSlice()},
			&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(nftables.TableFamilyIPv4), RegAddrMin: 1},
		}})
	})
}
