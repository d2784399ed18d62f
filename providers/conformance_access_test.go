package providers_test

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

// accessChecks are about who gets what.
var accessChecks = []check{
	{"each pod gets its own identity, as the audit log and status name it", func(n *node) {
		audited := map[string]bool{}
		for _, name := range []string{"api", "billing", "api"} {
			pod := n.Pod(name)
			n.served(pod, name)
			told, statuses := n.ask(pod).Disclosure, pod.Credentials(n)
			if len(statuses) != 1 || !statuses[0].Cached || statuses[0].Identity != told.Identity || told.CredentialID == "" {
				n.Errorf("the audit log has %+v, and status %+v", told, statuses)
			}
			audited[told.Identity] = true
		}
		if len(audited) != 2 {
			n.Errorf("two identities are audited as %v", audited)
		}
	}},
	{"a pod with no identity is told what would give it one", func(n *node) {
		n.served(n.Pod("api"), "api")
		pod := providertest.NewPod(providers.Grant{})
		got := n.ask(pod)
		if n.refused(got, providers.ReasonNoIdentity); got.Refusal.Fix == "" || len(pod.Credentials(n)) != 0 {
			n.Errorf("got %s, and the status %+v", got.Body, pod.Credentials(n))
		}
	}},
	{"a caller that is denied or unknown gets nothing from the cache", func(n *node) {
		pod := n.Pod("api")
		n.served(pod, "api")
		for reason, status := range map[providers.Reason]int{providers.ReasonDenied: http.StatusForbidden, providers.ReasonUnknownCaller: http.StatusServiceUnavailable} {
			pod.Refusal = providers.Refuse(reason, status, "because I say so")
			got := n.ask(pod)
			if n.refused(got, reason); !strings.Contains(string(got.Body), "because I say so") {
				n.Errorf("the reply does not say why: %s", got.Body)
			}
		}
	}},
	{"a forged request gets no credential", func(n *node) {
		pod := n.Pod("api")
		n.served(pod, "api")
		n.refused(pod.Send(n, n.Provider, n.Unguarded), providers.ReasonTokenRequired)
	}},
	{"no refusal or status holds a secret", func(n *node) {
		pod := n.Pod("api")
		n.retain(pod)
		body := string(n.ask(pod).Body)
		time.Sleep(time.Minute)
		var shown strings.Builder
		for i, status := range []int{http.StatusOK, http.StatusBadRequest, http.StatusInternalServerError} {
			n.Issuer.Heal()
			n.Issuer.Inject(emulator.Fault{Path: n.CallPath, Status: status, Body: body[:len(body)-2]})
			other := n.Pod(fmt.Sprint("other-", i))
			got := n.ask(other)
			if got.Refusal == nil {
				n.Fatalf("a reply that was cut short gave %s", got.Body)
			}
			fmt.Fprintf(&shown, "%s %+v %+v", got.Body, other.Credentials(n), pod.Credentials(n))
		}
		for _, secret := range n.Issuer.Secrets() {
			if strings.Contains(shown.String(), secret[max(len(secret)-40, 0):]) {
				n.Errorf("a secret is in %s", &shown)
			}
		}
	}},
}

// exchangeChecks apply where a credential is bought with a service account token.
var exchangeChecks = []check{
	{"a credential is only for the service account that bought it", func(n *node) {
		n.served(n.Pod("api"), "api")
		otherAccount, otherNamespace := n.Pod("api"), n.Pod("api")
		otherAccount.Caller.ServiceAccount, otherNamespace.Caller.Namespace = "other", "other"
		for _, pod := range []*providertest.Pod{otherAccount, otherNamespace} {
			got := n.ask(pod)
			n.refused(got, providers.ReasonCredentialRefused)
			if subject := emulator.Subject(pod.Caller.Namespace, pod.Caller.ServiceAccount); !strings.Contains(got.Refusal.Fix, subject) {
				n.Errorf("the fix does not say how to trust %s: %s", subject, got.Refusal.Fix)
			}
		}
	}},
}
