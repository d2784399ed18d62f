package doctor

import (
	"cmp"
	"crypto/tls"
	"errors"
	"net/http"
	"slices"
	"sync"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// issuer is a service that issues credentials, with what it answered.
type issuer struct {
	cloud     providers.CloudName
	federated bool
	reply     dated
	err       error
}

// callIssuers asks each cloud's service for nothing, which shows that it is there.
func (n *node) callIssuers() []issuer {
	var own providers.Node
	var federated []providers.Node
	if n.Proxy != nil && n.Proxy.Node != nil {
		own, federated = *n.Proxy.Node, n.Proxy.Federated
	} else if c, err := n.cloud(); err == nil {
		own = c.Node
	}
	nodes := slices.DeleteFunc(append([]providers.Node{own}, federated...), func(at providers.Node) bool { return at.CredentialService == "" })
	issuers := make([]issuer, len(nodes))
	var group sync.WaitGroup
	for i, at := range nodes {
		group.Go(func() {
			reply, err := n.get(at.CredentialService, true)
			issuers[i] = issuer{at.Cloud, at.Cloud != own.Cloud, reply, err}
		})
	}
	group.Wait()
	return issuers
}

// checkCredentialService gives the worst finding, with the others as evidence.
func checkCredentialService(n *node) finding {
	var findings []finding
	for _, i := range n.issuers() {
		findings = append(findings, i.judge(n.AllClouds.Named(i.cloud).Advice))
	}
	switch {
	case len(findings) == 0 && n.Provider.Upstream == nil:
		return found(NotChecked, "the node is in no cloud, and no running proxy federates with one")
	case len(findings) == 0:
		return found(NotChecked, "the node's cloud is not known")
	}
	order := []report.Result{Failure, Warning, OK}
	slices.SortStableFunc(findings, func(a, b finding) int { return slices.Index(order, a.Result) - slices.Index(order, b.Result) })
	worst := findings[0]
	for _, other := range findings[1:] {
		worst = worst.because(other.Summary).fix(other.Fix...)
	}
	return worst
}

func (i issuer) judge(advice providers.Advice) finding {
	name, harm, result, fix := cmp.Or(advice.Service, string(i.cloud)), "pods get no new credentials", Failure, advice.Fix
	if advice.WithoutService != "" && !i.federated {
		harm, result = advice.WithoutService, Warning
	}
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](i.err); untrusted {
		fix = "Check the clock. If a proxy inspects TLS, mount its certificate and set SSL_CERT_FILE."
	}
	switch status := i.reply.status; {
	case i.err != nil:
		return found(result, "%s at %s cannot be reached, so %s", name, i.reply.url, harm).because(i.err.Error()).fix("# " + fix)
	case status >= http.StatusInternalServerError || status == http.StatusProxyAuthRequired:
		return found(Warning, "%s at %s answers with status %d", name, i.reply.url, status).fix("imds-proxy status")
	}
	return found(OK, "%s answers at %s", name, i.reply.url)
}
