package report

import (
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// WhoAmIPath is where a pod asks who it is.
	WhoAmIPath = "/imds-proxy/whoami"
	// PingPath is answered with the name of the socket's namespace. Unlike WhoAmIPath, it
	// leaves no trace among the pod's refusals, so explain can request it.
	PingPath = "/imds-proxy/ping"
	// VersionHeader tells a pod that the proxy answered, and not the real service.
	VersionHeader = "X-Imds-Proxy"
)

// PodStatus is a caller with its identity.
type PodStatus struct {
	providers.Caller
	HostNetwork bool `json:"hostNetwork,omitempty"`
	// RuntimeClass may name a runtime with a network stack of its own, such as gVisor or Kata.
	RuntimeClass string                       `json:"runtimeClass,omitempty"`
	Rule         string                       `json:"rule,omitempty"`
	Credentials  []providers.CredentialStatus `json:"credentials,omitempty"`
	// Clouds has the home cloud, then each federated cloud in which a rule or an annotation names an identity.
	Clouds []CloudStatus `json:"clouds,omitempty"`
	// Overridden describes each annotation that names an identity which the pod does not get.
	Overridden []string `json:"overridden,omitempty"`
}

// Identities lists the caller's identities in every cloud.
func (p PodStatus) Identities() (names []string) {
	for _, cloud := range p.Clouds {
		names = append(names, cloud.Identities...)
	}
	return names
}

// MainCloud is the cloud that a one-line summary describes: the first in which a
// rule or an annotation applies to the caller, or else the home cloud.
func (p PodStatus) MainCloud() CloudStatus {
	for _, cloud := range p.Clouds {
		if cloud.Source != "" {
			return cloud
		}
	}
	if len(p.Clouds) == 0 {
		return CloudStatus{}
	}
	return p.Clouds[0]
}

// CloudStatus is a caller's identity in one cloud.
type CloudStatus struct {
	Cloud     providers.CloudName `json:"cloud"`
	Federated bool                `json:"federated,omitempty"`
	// Identities are role ARNs, client ids, "node" and the like.
	Identities []string `json:"identities,omitempty"`
	// Source says where the identities, or their refusal, came from.
	Source string `json:"source,omitempty"`
	// HasTokenFile is set on a pod that exchanges its own token, and need not call.
	HasTokenFile bool `json:"hasTokenFile,omitempty"`
	// Refusal is why the caller has no identity there.
	Refusal *providers.Refusal `json:"refusal,omitempty"`
}

// Explanation says what one caller gets, and why. It holds no secret.
type Explanation struct {
	Target string `json:"target"`
	// Known is false for an address that does not belong to exactly one pod.
	Known bool `json:"known"`
	// Recognised says how the proxy recognises the caller, or why it does not.
	Recognised []string `json:"recognised"`
	// Reach is nil for a caller whose network namespace is not known.
	Reach *Reach `json:"reach,omitempty"`
	PodStatus
	Rules    []RuleStep       `json:"rules"`
	Grant    *providers.Grant `json:"grant,omitempty"`
	Refusals []Refused        `json:"refusals"`
}

// Reach is the outcome of a request that the proxy sent to the metadata address
// from inside a pod's network namespace.
type Reach struct {
	// Reached is whether the proxy itself got that request.
	Reached bool   `json:"reached"`
	Detail  string `json:"detail"`
}

// RuleStep is one rule that was tried.
type RuleStep struct {
	Rule    string `json:"rule"`
	Matched bool   `json:"matched"`
	Outcome string `json:"outcome"`
}

// Refused is a refusal that a caller got, with the count of its repeats.
type Refused struct {
	providers.Refusal
	// Request is the method and path of the first request that was refused.
	Request string    `json:"request,omitempty"`
	Count   int       `json:"count"`
	First   time.Time `json:"first"`
	Last    time.Time `json:"last"`
}

// WhoAmI is what a caller may learn of itself. It holds no secret.
type WhoAmI struct {
	PodStatus
	// Grant is the grant in the home cloud.
	Grant    *providers.Grant `json:"grant,omitempty"`
	Refusals []Refused        `json:"refusals,omitempty"`
}
