package broker

import (
	"context"
	"net/http"
	"net/netip"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// Peer is where a connection comes from: a pod's network namespace, or an Address.
type Peer interface {
	providers.Peer
	// Caller says who is there. Unless ctx has ended, it may wait for under a second.
	// The text of its errors is fit to show to the peer.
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

// Nested is a container on a bridge inside a pod. It is that pod, if the pod's rule says so.
type Nested struct{ Peer }

var nestedRefused = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "containers nested in this pod are not served").
	WithFix("set nestedContainers: true on the pod's rule")

// refusalOf is why a peer may have nothing under this verdict, if so.
func (v *CloudVerdict) refusalOf(peer Peer) *providers.Refusal {
	if _, isNested := peer.(Nested); isNested && !v.nested && v.Refusal == nil {
		return nestedRefused
	}
	return v.Refusal
}

// noWait is a context that has already ended.
var noWait = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()
