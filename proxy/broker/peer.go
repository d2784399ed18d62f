package broker

import (
	"context"
	"net/netip"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// Peer is where a connection comes from: a pod's network namespace, or an Address.
type Peer interface {
	providers.Peer
	// Caller says who is behind the peer. It may wait for under a second, but not
	// if ctx has ended. The text of its errors is shown to the peer.
	Caller(ctx context.Context) (policy.Caller, error)
}

// Address is the peer of a plain listener, where a caller is its source address.
type Address netip.Addr

// ID is the address.
func (a Address) ID() string { return netip.Addr(a).String() }

// Has is true of the address itself.
func (a Address) Has(addr netip.Addr) bool { return addr == netip.Addr(a) }

// Caller never fails.
func (a Address) Caller(context.Context) (policy.Caller, error) {
	return policy.Caller{Addr: netip.Addr(a)}, nil
}

// Nested is a container on a bridge inside a pod. It is served as that pod only if
// the pod's rule sets nestedContainers.
type Nested struct{ Peer }

// noWait is a context that has already ended, so that Peer.Caller returns at once.
var noWait = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()
