package broker

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// History is what a caller has recently been given and refused.
type History interface {
	// Disclosed reports whether the caller got an identity's token for a resource.
	Disclosed(identity, resource string) bool
	Refusals() []report.Refused
}

// WhoAmI tells a caller what it gets, and why. It tells nothing about other pods.
func (b *Broker) WhoAmI(r *http.Request, peer Peer, history History) Outcome {
	caller, refusal := b.identify(r.Context(), peer)
	if refusal != nil {
		access, _ := b.peek(peer, home)
		return refusePlainly(access, refusal)
	}
	decision := b.awaitDecision(r.Context(), caller, home)
	if refusal := decision.refusalFor(peer); refusal != nil {
		return refusePlainly(&decision.Access, refusal)
	}
	who := report.WhoAmI{PodStatus: b.Status(caller), Grant: &decision.Grant, Refusals: history.Refusals()}
	who.Credentials = ownCredentials(who.Credentials, b.decide(caller), history)

	var body bytes.Buffer
	contentType := "text/plain; charset=utf-8"
	if strings.Contains(r.Header.Get("Accept"), "application/json") {
		contentType = "application/json"
		_ = json.NewEncoder(&body).Encode(who) // writing to memory cannot fail
	} else {
		who.Print(&body)
	}
	return Outcome{Reply: plainReply(http.StatusOK, contentType, body.Bytes()), Access: &decision.Access}
}

// ownCredentials leaves out the credentials that only other pods asked for. Pods that
// share an identity share its tokens, but each pod chooses its own resources. Under
// via: node, each pod chooses the identity too.
func ownCredentials(all []providers.CredentialStatus, decisions []Decision, history History) []providers.CredentialStatus {
	var granted []string
	for _, decision := range decisions {
		for _, identity := range decision.Grant.Azure {
			granted = append(granted, identity.Resources...)
		}
	}
	own := slices.DeleteFunc(all, func(c providers.CredentialStatus) bool {
		if c.Resource == "" {
			return false
		}
		// This failure may quote the identity that another pod chose. The caller
		// still sees its own failures, among its refusals.
		if c.Identity == string(providers.ViaNode) && c.Failure != nil {
			return true
		}
		return !history.Disclosed(c.Identity, c.Resource) && !slices.Contains(granted, c.Resource)
	})
	return slices.CompactFunc(own, func(a, b providers.CredentialStatus) bool {
		return a.Identity == b.Identity && a.Resource == b.Resource
	})
}

// Explain is Status, with the home cloud's grant and the rules that were tried.
func (b *Broker) Explain(caller policy.Caller) report.Explanation {
	explanation := report.Explanation{Known: true, PodStatus: b.Status(caller), Rules: []report.RuleStep{}}
	decision := &b.decide(caller)[home]
	if decision.Refusal == nil {
		explanation.Grant = &decision.Grant
	}
	_, steps := decision.madeBy.Policy.Explain(caller, decision.madeBy.Env)
	for _, step := range steps {
		explanation.Rules = append(explanation.Rules, report.RuleStep{Rule: step.Rule, Matched: step.Matched, Outcome: step.Outcome})
	}
	return explanation
}

// Status describes a caller, using the same decisions that its requests get. Call it only once the
// broker is ready.
func (b *Broker) Status(caller policy.Caller) report.PodStatus {
	decisions := b.decide(caller)
	status := report.PodStatus{Caller: decisions[home].Access.Caller, Rule: decisions[home].Grant.Rule}
	if caller.Pod != nil {
		status.HostNetwork, status.RuntimeClass = caller.Pod.HostNetwork, caller.Pod.RuntimeClass
	}
	for index := range decisions {
		d := &decisions[index]
		if index != home && !d.Named {
			continue
		}
		status.Clouds = append(status.Clouds, report.CloudStatus{
			Cloud: d.Cloud, Federated: index != home, Identities: d.Identities, Source: d.Source,
			HasTokenFile: d.HasTokenFile, Refusal: cmp.Or(d.Refusal, d.Grant.NoIdentity),
		})
		status.Overridden = append(status.Overridden, d.Overridden...)
		if d.Refusal == nil && !status.HostNetwork {
			status.Credentials = append(status.Credentials, b.clouds[index].Credentials(&d.Access)...)
		}
	}
	return status
}
