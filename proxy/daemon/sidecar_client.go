package daemon

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

// Wait returns once a sidecar listens, or ctx has ended.
func Wait(ctx context.Context, listen netip.AddrPort) error {
	var dialer net.Dialer
	for ; ctx.Err() == nil; lifecycle.Sleep(ctx, 20*time.Millisecond) {
		if conn, err := dialer.DialContext(ctx, "tcp", listen.String()); err == nil {
			return conn.Close()
		}
	}
	return fmt.Errorf("no sidecar listens on %s; its log says why", listen)
}
