package broker

import (
	"strings"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// The reasons of the Events that pods get.
const (
	eventRefused     = "CloudIdentityRefused"
	eventUnavailable = "CloudIdentityUnavailable"
	eventHostNetwork = "CloudIdentityIgnored"
	eventOverridden  = "CloudIdentityOverridden"
)

// Raise tells a pod's owners, who may have no access to the node, that it did not
// get its identity.
func (b *Broker) Raise(caller providers.Caller, refusal *providers.Refusal) {
	switch refusal.Reason {
	case providers.ReasonDenied, providers.ReasonNoIdentity, providers.ReasonBadAnnotation, providers.ReasonNoConsent,
		providers.ReasonOtherIdentity, providers.ReasonResourceNotAllowed, providers.ReasonTokenRequired,
		providers.ReasonCredentialRefused:
		b.event(caller, eventRefused, refusal.Error())
	case providers.ReasonCredentialUnavailable:
		b.event(caller, eventUnavailable, refusal.Error())
	}
}

// RaiseUnserved tells a pod's owners that its requests do not reach the proxy.
func (b *Broker) RaiseUnserved(caller providers.Caller, reason string) {
	b.event(caller, eventUnavailable, "imds-proxy cannot serve this pod: "+reason)
}

func (b *Broker) event(caller providers.Caller, reason, message string) {
	if b.cfg.Event != nil && caller.Pod != "" {
		b.cfg.Event(caller, reason, message)
	}
}

// prefetchFailed reports a credential that could not be fetched ahead or renewed.
// No request has been refused for it yet, so nothing else would tell of it.
func (b *Broker) prefetchFailed(caller providers.Caller, credential providers.CredentialStatus) {
	b.cfg.Logger.Warn("cannot fetch a credential", zap.Stringer("caller", caller),
		zap.String("identity", credential.Identity), zap.Bool("stillServed", credential.Cached),
		zap.String("reason", string(credential.Failure.Reason)), zap.Error(credential.Failure))
	if !credential.Cached {
		b.Raise(caller, credential.Failure)
	}
}

// warnOwners tells of each identity that a pod names but will not get.
func (b *Broker) warnOwners(pod *policy.Pod, verdict *Verdict) {
	caller := verdict.Clouds[home].Access.Caller
	var ignored []string
	for _, in := range verdict.Clouds {
		for _, overridden := range in.Decision.Overridden {
			b.event(caller, eventOverridden, overridden)
		}
		for _, name := range in.Decision.Identities {
			if pod.HostNetwork && !in.Decision.HasTokenFile && name != string(providers.ViaNode) {
				ignored = append(ignored, name)
			}
		}
	}
	if len(ignored) > 0 {
		b.cfg.Logger.Warn("a hostNetwork pod names an identity, but its requests are not intercepted: it gets the node's",
			zap.String("namespace", caller.Namespace), zap.String("pod", caller.Pod), zap.Strings("identities", ignored))
		b.event(caller, eventHostNetwork, "the pod uses the host's network, so the metadata service gives it the node's identity, not "+
			strings.Join(ignored, ", ")+"; turn hostNetwork off, or have the pod exchange its own service account token")
	}
}
