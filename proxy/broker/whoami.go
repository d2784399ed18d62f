package broker

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// History is what a caller has been given and refused of late.
type History interface {
	// Disclosed reports whether the caller got an identity's token for a resource.
	Disclosed(identity, resource string) bool
	Refusals() []report.Refused
}

// WhoAmI tells a caller what it gets, and why. It tells nothing of another pod.
func (b *Broker) WhoAmI(r *http.Request, peer Peer, history History) Outcome {
	caller, refusal := b.identify(r.Context(), peer)
	if refusal != nil {
		access, _ := b.peek(peer, home)
		return refusePlainly(access, refusal)
	}
	own := b.decideIn(r.Context(), home, caller)
	if refusal := own.refusalOf(peer); refusal != nil {
		return refusePlainly(&own.Access, refusal)
	}
	who := report.WhoAmI{PodStatus: b.Status(caller), Grant: &own.Access.Grant, Refusals: history.Refusals()}
	who.Credentials = ownCredentials(who.Credentials, b.decide(caller), history)

	var body bytes.Buffer
	contentType := "text/plain; charset=utf-8"
	if strings.Contains(r.Header.Get("Accept"), "application/json") {
		contentType = "application/json"
		_ = json.NewEncoder(&body).Encode(who) // into memory
	} else {
		who.Print(&body)
	}
	return Outcome{Reply: plainReply(http.StatusOK, contentType, body.Bytes()), Access: &own.Access}
}

// ownCredentials leaves out what others chose. Pods that share an identity share
// its tokens, but each chooses its resources, and under via: node the identity too.
func ownCredentials(all []providers.CredentialStatus, verdict *Verdict, history History) []providers.CredentialStatus {
	own := slices.DeleteFunc(all, func(c providers.CredentialStatus) bool {
		if c.Resource == "" {
			return false
		}
		// Such a failure may quote another pod's choice. The caller's own are among its refusals.
		if c.Identity == string(providers.ViaNode) && c.Failure != nil {
			return true
		}
		return !history.Disclosed(c.Identity, c.Resource) && !verdict.lists(c.Resource)
	})
	return slices.CompactFunc(own, func(a, b providers.CredentialStatus) bool {
		return a.Identity == b.Identity && a.Resource == b.Resource
	})
}

// lists reports whether the caller's own grant names a resource.
func (v *Verdict) lists(resource string) bool {
	return slices.ContainsFunc(v.Clouds, func(in *CloudVerdict) bool {
		return slices.ContainsFunc(in.Access.Grant.Azure, func(id providers.AzureIdentity) bool { return slices.Contains(id.Resources, resource) })
	})
}
