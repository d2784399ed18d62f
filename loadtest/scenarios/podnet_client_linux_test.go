package scenarios

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// What a roleClient gets in place of a reply.
const (
	connectionRefused = "connection refused"
	noConnection      = "no connection"
)

// connectWindow bounds a connection that may never come. The lab's links deliver at once,
// and the kernel answers a SYN without waiting for the proxy.
const connectWindow = 300 * time.Millisecond

// roleClient asks one metadata address for credentials, as an SDK does but with no retry.
type roleClient struct {
	t     *testing.T
	cloud *lab.AWS
	from  *lab.Namespace
	// source, if valid, is the address that it sends from.
	source netip.Addr
	server netip.Addr
}

// clientsIn returns a client for each metadata address.
func clientsIn(t *testing.T, cloud *lab.AWS, from *lab.Namespace) (clients []roleClient) {
	servers := []string{lab.MetadataIPv4}
	if lab.HasIPv6() {
		servers = append(servers, lab.MetadataIPv6)
	}
	for _, server := range servers {
		clients = append(clients, roleClient{t: t, cloud: cloud, from: from, server: netip.MustParseAddr(server)})
	}
	return clients
}

// clientAt returns a client that sends from an address of the namespace.
func clientAt(t *testing.T, cloud *lab.AWS, from *lab.Namespace, source netip.Addr) roleClient {
	return roleClient{t: t, cloud: cloud, from: from, source: source, server: netip.MustParseAddrPort(metadataLike(source)).Addr()}
}

func (c roleClient) dial(port uint16, within time.Duration) (conn net.Conn, err error) {
	dialer := net.Dialer{Timeout: within}
	if c.source.IsValid() {
		dialer.LocalAddr = &net.TCPAddr{IP: c.source.AsSlice()}
	}
	err = c.from.Do(func() error {
		conn, err = dialer.Dial("tcp", netip.AddrPortFrom(c.server, port).String())
		return err
	})
	return conn, err
}

// ask returns the role that STS says the credentials belong to, or else what stood in the
// way: "503 unknown_caller", connectionRefused or noConnection.
func (c roleClient) ask(connectWithin time.Duration) string {
	c.t.Helper()
	transport := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return c.dial(80, connectWithin) }}
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport, Timeout: lab.Patience}
	var failure string
	send := func(method, path, header string) string {
		if failure != "" {
			return ""
		}
		request, err := http.NewRequestWithContext(c.t.Context(), method, "http://"+metadataLike(c.server)+path, nil)
		networkMust(c.t, err)
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
		response, err := client.Do(request)
		if err != nil {
			failure = describeFailure(err)
			return ""
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err != nil {
			failure = err.Error()
		} else if response.StatusCode != http.StatusOK {
			failure = fmt.Sprint(response.StatusCode, " ", lab.Reply{Header: response.Header}.Reason())
		}
		return string(body)
	}
	token := "X-aws-ec2-metadata-token: " + send(http.MethodPut, lab.TokenPath, lab.TokenTTL)
	document := send(http.MethodGet, lab.RolesPath+send(http.MethodGet, lab.RolesPath, token), token)
	if failure != "" {
		return failure
	}
	return c.cloud.RoleIn(document)
}

func describeFailure(err error) string {
	if errors.Is(err, syscall.ECONNREFUSED) {
		return connectionRefused
	}
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" {
		return noConnection
	}
	return err.Error()
}

func (c roleClient) check(want string, connectWithin time.Duration) error {
	c.t.Helper()
	if got := c.ask(connectWithin); got != want {
		return fmt.Errorf("at %s, %s got %q, want %q", c.server, c.from.Name, got, want)
	}
	return nil
}

// expect asks once.
func (c roleClient) expect(want string) {
	c.t.Helper()
	networkMust(c.t, c.check(want, lab.Patience))
}

// await asks until the proxy has caught up with a change.
func (c roleClient) await(want string) {
	c.t.Helper()
	lab.Eventually(c.t, func() error { return c.check(want, connectWindow) })
}

// expectNoConnection fails the test if anything accepts a connection at one of the ports.
func (c roleClient) expectNoConnection(ports ...uint16) {
	c.t.Helper()
	for _, port := range ports {
		if conn, err := c.dial(port, connectWindow); err == nil {
			conn.Close()
			c.t.Fatalf("%s connected to port %d of %s", c.from.Name, port, c.server)
		}
	}
}

// expectAtBoth has a namespace ask once at each metadata address.
func expectAtBoth(t *testing.T, cloud *lab.AWS, from *lab.Namespace, want string) {
	t.Helper()
	for _, client := range clientsIn(t, cloud, from) {
		client.expect(want)
	}
}

// awaitAtBoth is expectAtBoth after a change that the proxy has yet to see.
func awaitAtBoth(t *testing.T, cloud *lab.AWS, from *lab.Namespace, want string) {
	t.Helper()
	for _, client := range clientsIn(t, cloud, from) {
		client.await(want)
	}
}

// saying answers every request with the text.
func saying(text string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) })
}

func expectSays(t *testing.T, from *lab.Namespace, url, want string) {
	t.Helper()
	if got := from.Read(url); got != want {
		t.Fatalf("at %s, %s got %q, want %q", url, from.Name, got, want)
	}
}
