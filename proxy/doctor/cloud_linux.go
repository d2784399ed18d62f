package doctor

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func checkUpstream(n *node) finding {
	c, err := n.cloud()
	switch {
	case n.Provider.Upstream == nil:
		return notChecked("the node is in no cloud, and has no --upstream")
	case err == nil && c.Region == "":
		return passed("a service answers at %s", n.Provider.Upstream)
	case err == nil:
		return passed("%s answers at %s: region %s, account %s", c.Cloud, n.Provider.Upstream, c.Region, c.Account)
	case c.root.status == 0:
		return failure("the metadata service at %s does not answer the node", n.Provider.Upstream).WithEvidence(err.Error()).WithFix(
			"# Check --upstream, the node's route to it, and the node's own OUTPUT rules:",
			"ip route get "+providers.ShellQuote(n.Provider.Upstream.Hostname()),
			"# On an IPv6-only EC2 instance, use --upstream 'http://[fd00:ec2::254]'.")
	}
	return failure("%s answers, but does not describe the node", n.Provider.Upstream).
		WithEvidence(err.Error(), fmt.Sprintf("GET / got status %d", c.root.status)).WithFix(
		"# Check --provider and --upstream. On AWS, status 403 means that the service is turned off:",
		`aws ec2 modify-instance-metadata-options --instance-id "$INSTANCE_ID" --http-endpoint enabled`)
}

// cloud is the metadata service's current description of the node.
type cloud struct {
	providers.Node
	// root is the reply to GET /.
	root httpReply
}

func (n *node) findCloud() (cloud, error) {
	var c cloud
	var err error
	if n.Provider.Upstream != nil {
		if c.root, err = n.get(n.Provider.Upstream.String()+"/", false); err != nil {
			return c, err
		}
	}
	ctx, cancel := context.WithTimeout(n.ctx, callTimeout)
	defer cancel()
	detected, err := n.Clouds.Detect(ctx, n.Provider.Upstream)
	if err != nil {
		return c, err
	}
	settings := n.Provider
	settings.TokenKey, settings.Logger = []byte(rand.Text()), zap.NewNop()
	provider, err := detected.New(settings)
	if err != nil {
		return c, err
	}
	defer provider.Close()
	c.Node, err = provider.Discover(ctx)
	return c, err
}

// homeNode describes the node in its home cloud. It is zero if neither a running proxy nor the
// metadata service gives a description.
func (n *node) homeNode() providers.Node {
	if n.Proxy != nil && n.Proxy.Node != nil {
		return *n.Proxy.Node
	}
	if c, err := n.cloud(); err == nil {
		return c.Node
	}
	return providers.Node{}
}

// checkCredentialService returns the worst finding among the clouds, with the other findings as evidence.
func checkCredentialService(n *node) finding {
	findings := inParallel(n.credentialClouds(), n.callCredentialService)
	switch {
	case len(findings) == 0 && n.Provider.Upstream == nil:
		return notChecked("the node is in no cloud, and no running proxy federates with one")
	case len(findings) == 0:
		return notChecked("the node's cloud is not known")
	}
	slices.SortStableFunc(findings, report.WorstFirst)
	worst := findings[0]
	for _, other := range findings[1:] {
		worst = worst.WithEvidence(other.Summary).WithFix(other.Fix...)
	}
	return worst
}

// credentialClouds describes the node in each cloud that has a token service.
func (n *node) credentialClouds() []providers.Node {
	clouds := []providers.Node{n.homeNode()}
	if n.Proxy != nil {
		clouds = append(clouds, n.Proxy.Federated...)
	}
	return slices.DeleteFunc(clouds, func(in providers.Node) bool { return in.CredentialService == "" })
}

// callCredentialService sends a cloud's token service an empty request, to see whether it can be
// reached.
func (n *node) callCredentialService(in providers.Node) finding {
	advice := n.AllClouds.Named(in.Cloud).Advice
	name, harm, result, fix := cmp.Or(advice.Service, string(in.Cloud)), "pods get no new credentials", report.Failure, advice.Fix
	if advice.WithoutService != "" && in.Cloud == n.homeNode().Cloud {
		harm, result = advice.WithoutService, report.Warning
	}
	reply, err := n.get(in.CredentialService, true)
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		fix = "Check the clock. If a proxy inspects TLS, mount its certificate and set SSL_CERT_FILE."
	}
	switch {
	case err != nil:
		return found(result, "%s at %s cannot be reached, so %s", name, reply.url, harm).WithEvidence(err.Error()).WithFix("# " + fix)
	case reply.status >= http.StatusInternalServerError || reply.status == http.StatusProxyAuthRequired:
		return warning("%s at %s answers with status %d", name, reply.url, reply.status).WithFix("imds-proxy status")
	}
	return passed("%s answers at %s", name, reply.url)
}

func checkClock(n *node) finding {
	// The clock is compared with a token service's. The metadata service is only the second choice,
	// because its clock is that of the VM's host.
	var reply httpReply
	if clouds := n.credentialClouds(); len(clouds) > 0 {
		reply, _ = n.get(clouds[0].CredentialService, true) // the credential-service check reports the error
	}
	if reply.skew == nil {
		c, _ := n.cloud()
		reply = c.root
	}
	if reply.skew == nil {
		return notChecked("no service answered with a date")
	}
	skew, direction := reply.skew.Abs().Truncate(time.Second), "ahead of"
	if *reply.skew < 0 {
		direction = "behind"
	}
	fix := []string{"# On the node:", "timedatectl set-ntp true && chronyc makestep"}
	switch {
	case skew >= 5*time.Minute:
		return failure("the node's clock is %s %s %s: signed requests can be refused, and expiry is misjudged", skew, direction, reply.url).WithFix(fix...)
	case skew >= 30*time.Second:
		return warning("the node's clock is %s %s %s", skew, direction, reply.url).WithFix(fix...)
	}
	return passed("within %s of %s", skew+time.Second, reply.url)
}
