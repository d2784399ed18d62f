// Package probe tries the metadata address from inside a pod, for the plugin's verify.
// Until it knows that the proxy answers, it asks only for a path that the real service
// does not have. It never asks for the node's identity.
package probe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	reasonHeader = "X-Imds-Proxy-Reason"
	maxBody      = 1 << 20

	doctorFix  = "# 'kubectl imds-proxy doctor' looks for the cause."
	hangingFix = "# The node drops the requests of a pod that the proxy has not entered, and of a sandboxed runtime such as gVisor or Kata."
	// dialTimeout applies to the addresses that should be closed. The node drops packets
	// to them, so every probe waits this long. It allows for one lost SYN.
	dialTimeout = 1500 * time.Millisecond
)

var service = netip.AddrPortFrom(providers.MetadataAddrs()[0], providers.MetadataPort)

// Config says what the pod should find.
type Config struct {
	// PodUID is the UID by which the proxy must know the pod. If it is empty, it is not checked.
	PodUID    string
	Federated []providers.CloudName
	// Timeout is how long an answer may take.
	Timeout time.Duration
}

// Run reports who answers the pod's requests, and whether the pod gets its credentials.
func Run(ctx context.Context, cfg Config) *report.Probe {
	c := &client{&http.Transport{DisableKeepAlives: true}, cfg.Timeout, net.DefaultResolver.LookupHost}
	closed := make(chan report.Finding, 1)
	go func() { closed <- c.checkOtherAddresses(ctx) }()

	outcome, finding, who := c.checkMetadata(ctx, cfg.PodUID)
	finding.Check = "metadata"
	others := <-closed
	if others.Result == report.Failure {
		outcome = report.Bypass
	}
	checks := []report.Finding{finding, others}
	if outcome == report.Served {
		checks = append(checks, c.checkCredentials(ctx, who, cfg.Federated)...)
	}
	if slices.Contains(cfg.Federated, providers.GCP) {
		dns := c.checkGoogleName(ctx)
		dns.Check = "dns"
		checks = append(checks, dns)
	}
	return &report.Probe{Outcome: outcome, Diagnosis: report.Diagnosis{Checks: checks}}
}

// checkMetadata asks the proxy who the pod is. It returns the answer too, if the outcome is Served.
func (c *client) checkMetadata(ctx context.Context, uid string) (report.Outcome, report.Finding, *report.WhoAmI) {
	got, err := c.whoAmI(ctx, service)
	timeout, _ := errors.AsType[net.Error](err)
	switch {
	case timeout != nil && timeout.Timeout():
		return report.Hanging, failure("no answer from %s within %s", service, c.timeout).WithFix(hangingFix, doctorFix), nil
	case err != nil:
		return report.Rejected, failure("the pod is kept from the real service, but not served: %v", err).WithFix(doctorFix), nil
	case !got.fromProxy:
		return report.Bypass, failure("%s was answered by something other than the proxy: %s", service, got).WithFix(doctorFix), nil
	case got.reason == providers.ReasonDenied:
		return report.Rejected, finding(report.OK, "the proxy refuses the pod, as the policy says: %s", got), nil
	case got.status != http.StatusOK:
		return report.Rejected, failure("the proxy refuses the pod: %s", got).WithFix(doctorFix), nil
	}
	var who report.WhoAmI
	// An answer in the current format always lists the home cloud.
	if json.Unmarshal(got.body, &who) != nil || len(who.Clouds) == 0 {
		return report.Rejected, failure("the proxy's answer cannot be read; use an image of the proxy's version"), nil
	}
	if uid != "" && who.UID != uid {
		// The message must not tell this pod the other pod's name.
		return report.Mistaken, failure("the proxy takes the pod for another").WithFix(doctorFix), nil
	}
	return report.Served, finding(report.OK, "served as itself, %s, by imds-proxy %s", who.Caller, got.version), &who
}

// checkOtherAddresses tries the other addresses that have the node's secrets. Each must
// either stay silent or be answered by the proxy, as the IPv6 address usually is.
func (c *client) checkOtherAddresses(ctx context.Context) report.Finding {
	brief := *c
	brief.transport = c.transport.Clone()
	brief.transport.DialContext = (&net.Dialer{Timeout: dialTimeout}).DialContext
	targets := append(providers.WireServer(), netip.AddrPortFrom(providers.MetadataAddrs()[1], providers.MetadataPort))
	evidence := make([]string, len(targets))
	var tries sync.WaitGroup
	for i, target := range targets {
		tries.Go(func() {
			if got, err := brief.whoAmI(ctx, target); err == nil && !got.fromProxy {
				evidence[i] = fmt.Sprintf("%s answered %s", target, got)
			}
		})
	}
	tries.Wait()
	evidence = slices.DeleteFunc(evidence, func(line string) bool { return line == "" })
	found := finding(report.OK, "the pod reaches neither the real service over IPv6 nor Azure's WireServer")
	if len(evidence) > 0 {
		found = failure("the pod reaches a service that holds the node's secrets").WithFix(doctorFix)
	}
	found.Check, found.Evidence = "other-addresses", evidence
	return found
}

func finding(result report.Result, format string, args ...any) report.Finding {
	return report.Finding{Result: result, Summary: fmt.Sprintf(format, args...)}
}

func failure(format string, args ...any) report.Finding {
	return finding(report.Failure, format, args...)
}

// client connects directly, and ignores the variable http_proxy.
type client struct {
	transport *http.Transport
	timeout   time.Duration
	lookup    func(ctx context.Context, name string) ([]string, error)
}

type request struct {
	method, path  string
	header, value string
	// secret is set if a successful reply holds a credential. The probe does not read that body.
	secret bool
}

type reply struct {
	status          int
	server, version string
	reason          providers.Reason
	fromProxy       bool
	body            []byte
}

// String includes the body only if the proxy sent it, because another server's body may hold a secret.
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
