// Package forwarded tells a request that a pod relays for somebody else from
// one of its own.
package forwarded

import (
	"net/http"
	"net/netip"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// ForAnother reports whether X-Forwarded-For names anyone but the caller. A
// mesh's sidecar names only the pod itself, or loopback.
func ForAnother(header http.Header, client providers.Client) bool {
	for _, value := range header["X-Forwarded-For"] {
		for hop := range strings.SplitSeq(value, ",") {
			addr, err := netip.ParseAddr(strings.TrimSpace(hop))
			if err != nil || !addr.IsLoopback() && !client.Has(addr.Unmap()) {
				return true
			}
		}
	}
	return false
}
