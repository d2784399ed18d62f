package podnet

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// mount is a network namespace that is mounted in one of Config.Dirs.
type mount struct {
	// paths has more than one entry if the namespace is mounted more than once.
	paths   []string
	inode   uint64
	created time.Time
}

// Namespace is one pod's network namespace. It is the broker.Peer of every
// connection that its listeners accept.
type Namespace struct {
	mount
	sockets
	schedule
	id      string
	callers Callers

	entered atomic.Bool
	err     atomic.Pointer[error]
	// nested is whether containers on the pod's own bridges are to be served.
	nested atomic.Bool

	// firstRequest is when the first request came, and record is the CNI record that
	// was then found. Only Kubernetes uses them.
	firstRequest atomic.Pointer[time.Time]
	record       atomic.Pointer[record]
}

// ID is the same in every process for as long as the namespace exists, and no
// other namespace ever has it.
func (ns *Namespace) ID() string { return ns.id }

// Path is where the namespace is mounted.
func (ns *Namespace) Path() string { return ns.paths[0] }

// Caller says who is in the namespace. If the caller is not known yet, it waits
// for under a second, but not if ctx has ended.
func (ns *Namespace) Caller(ctx context.Context) (policy.Caller, error) {
	return ns.callers.identify(ctx, ns)
}

// Has reports whether an address is one of the caller's own.
func (ns *Namespace) Has(addr netip.Addr) bool { return slices.Contains(ns.callers.addrs(ns), addr) }

// Err returns the error of the last attempt to enter or repair the namespace.
func (ns *Namespace) Err() error {
	if err := ns.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Reach sends a request to the metadata address from inside the namespace, as the
// pod would, and says whether this proxy's listener there answered it.
func (ns *Namespace) Reach(ctx context.Context) *report.Reach {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	target := netip.AddrPortFrom(providers.MetadataAddrs()[0], providers.MetadataPort)
	// The pod can put a server of its own at the address, so only the start of a reply is read.
	transport := http.Transport{
		DisableKeepAlives: true, MaxResponseHeaderBytes: 4 << 10,
		DialContext: func(context.Context, string, string) (net.Conn, error) { return ns.dial(ctx, target) },
	}
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+target.String()+report.PingPath, nil) // the URL is ours
	reply, err := transport.RoundTrip(request)
	if err != nil {
		return &report.Reach{Detail: fmt.Sprintf("a request to %s from inside %s failed: %v", target, ns.Path(), err)}
	}
	defer reply.Body.Close()
	if body, _ := io.ReadAll(io.LimitReader(reply.Body, 1<<10)); string(body) != ns.id {
		return &report.Reach{Detail: fmt.Sprintf("a request to %s from inside %s was answered by another server, with status %d",
			target, ns.Path(), reply.StatusCode)}
	}
	return &report.Reach{Reached: true, Detail: fmt.Sprintf("a request to %s from inside %s reached the proxy", target, ns.Path())}
}
