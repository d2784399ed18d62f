package probe

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	reasonHeader = "X-Imds-Proxy-Reason"
	maxBody      = 1 << 20
)

var service = netip.AddrPortFrom(providers.MetadataAddrs()[0], providers.MetadataPort)

// client goes straight to an address, whatever http_proxy says.
type client struct {
	transport *http.Transport
	timeout   time.Duration
	lookup    func(ctx context.Context, name string) ([]string, error)
}

func newClient(timeout time.Duration) *client {
	return &client{&http.Transport{DisableKeepAlives: true}, timeout, net.DefaultResolver.LookupHost}
}

type request struct {
	method, path  string
	header, value string
	// secret is set if a success has a credential, which is then left unread.
	secret bool
}

type reply struct {
	status          int
	server, version string
	reason          providers.Reason
	fromProxy       bool
	body            []byte
}

// String quotes only what the proxy said.
func (r reply) String() string {
	text := fmt.Sprint("status ", r.status)
	if r.fromProxy {
		text += ", " + strings.Join(strings.Fields(string(r.body)), " ")
	} else if r.server != "" {
		text += " from the server " + r.server
	}
	return report.EscapeLine(report.Truncate(text, 1000))
}

func (c *client) send(ctx context.Context, to netip.AddrPort, r request) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	host := strings.TrimSuffix(to.String(), ":80") // as the SDKs write it
	out, err := http.NewRequestWithContext(ctx, r.method, "http://"+host+r.path, nil)
	if err != nil {
		return reply{}, err
	}
	out.Header.Set(r.header, r.value)
	in, err := c.transport.RoundTrip(out)
	if err != nil {
		return reply{}, err
	}
	defer in.Body.Close()
	got := reply{status: in.StatusCode, server: in.Header.Get("Server"), version: in.Header.Get(report.VersionHeader), reason: providers.Reason(in.Header.Get(reasonHeader))}
	got.fromProxy = got.version != "" || got.reason != ""
	if !r.secret || got.fromProxy && got.status != http.StatusOK {
		got.body, _ = io.ReadAll(io.LimitReader(in.Body, maxBody)) // the headers already say who answered
	}
	return got, nil
}

func (c *client) whoAmI(ctx context.Context, to netip.AddrPort) (reply, error) {
	return c.send(ctx, to, request{method: http.MethodGet, path: report.WhoAmIPath, header: "Accept", value: "application/json"})
}
