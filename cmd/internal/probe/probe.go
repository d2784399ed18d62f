// Package probe tries the metadata address from inside a pod, for the plugin's
// verify. Until the proxy has answered, it asks for nothing that the real service
// has, and it never asks for the node's identity.
package probe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	doctorFix  = "# 'kubectl imds-proxy doctor' looks for the cause."
	hangingFix = "# The node drops the requests of a pod that the proxy has not entered, and of a sandboxed runtime such as gVisor or Kata."
	// closedWait is how long a closed address gets to accept a connection. The node drops
	// what is sent there, so every probe waits this long. It allows for one lost SYN.
	closedWait = 1500 * time.Millisecond
)

// Config says what the pod should find.
type Config struct {
	// PodUID is empty if any caller will do.
	PodUID    string
	Federated []providers.CloudName
	// Timeout is how long an answer may take.
	Timeout time.Duration
}

// Run reports what the pod's requests lead to.
func Run(ctx context.Context, cfg Config) *report.Probe {
	c := newClient(cfg.Timeout)
	closed := make(chan report.Finding, 1)
	go func() { closed <- c.checkOtherAddresses(ctx) }()

	outcome, finding, who := c.checkMetadata(ctx, cfg.PodUID)
	finding.Check = "metadata"
	others := <-closed
	if others.Result == report.Failure {
		outcome = report.Bypass
	}
	checks := []report.Finding{finding, others}
	if outcome == report.Served && who != nil {
		checks = append(checks, c.checkCredentials(ctx, who, cfg.Federated)...)
	}
	return &report.Probe{Outcome: outcome, Diagnosis: report.Diagnosis{Checks: append(checks, c.checkNames(ctx, cfg.Federated)...)}}
}

// checkMetadata returns the pod's own description too, if the proxy gave one.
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
	if err := json.Unmarshal(got.body, &who); err != nil {
		return report.Rejected, failure("the proxy's answer cannot be read: %v", err), nil
	}
	if uid != "" && who.UID != uid {
		// The other pod's name is not this pod's to learn.
		return report.Mistaken, failure("the proxy takes the pod for another").WithFix(doctorFix), nil
	}
	return report.Served, finding(report.OK, "served as itself, %s, by imds-proxy %s", who.Caller, got.version), &who
}

// checkOtherAddresses tries the other ways to the node's secrets. At the IPv6
// address the proxy answers, unless the pod has IPv6 turned off.
func (c *client) checkOtherAddresses(ctx context.Context) report.Finding {
	brief := *c
	brief.transport = c.transport.Clone()
	brief.transport.DialContext = (&net.Dialer{Timeout: closedWait}).DialContext
	targets := append(providers.WireServer(), netip.AddrPortFrom(providers.MetadataAddrs()[1], providers.MetadataPort))
	reached := make(chan string, len(targets))
	for _, target := range targets {
		go func() {
			if got, err := brief.whoAmI(ctx, target); err == nil && !got.fromProxy {
				reached <- fmt.Sprintf("%s answered %s", target, got)
			} else {
				reached <- ""
			}
		}()
	}
	var evidence []string
	for range targets {
		if line := <-reached; line != "" {
			evidence = append(evidence, line)
		}
	}
	found := finding(report.OK, "the pod reaches neither the real service over IPv6 nor Azure's WireServer")
	if len(evidence) > 0 {
		found = failure("the pod reaches a service that holds the node's secrets").WithFix(doctorFix)
	}
	slices.Sort(evidence)
	found.Check, found.Evidence = "other-addresses", evidence
	return found
}

func finding(result report.Result, format string, args ...any) report.Finding {
	return report.Finding{Result: result, Summary: fmt.Sprintf(format, args...)}
}

func failure(format string, args ...any) report.Finding {
	return finding(report.Failure, format, args...)
}
