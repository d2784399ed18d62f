// Package report holds what the proxy says of itself, as JSON and as text. It has
// no node code, so that the kubectl plugin can use it.
package report

import (
	"errors"
	"net/netip"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Readiness is whether a process can answer pods.
type Readiness struct {
	Instance string `json:"instance,omitempty"`
	Ready    bool   `json:"ready"`
	// Waiting lists what the process still lacks.
	Waiting []string `json:"waiting,omitempty"`
}

// Status describes a running proxy. It holds no secret.
type Status struct {
	Readiness
	Version  string    `json:"version"`
	Started  time.Time `json:"started"`
	Settings []Setting `json:"settings"`
	// Node is nil until the metadata service has answered.
	Node *providers.Node `json:"node,omitempty"`
	// Federated describes the clouds of --federate.
	Federated []providers.Node `json:"federated,omitempty"`
	Listen    []netip.AddrPort `json:"listen"`
	Policy    PolicyStatus     `json:"policy"`
	Callers   CallersStatus    `json:"callers"`
	Intercept InterceptStatus  `json:"intercept"`
	// PodNetwork is nil with --intercept none.
	PodNetwork *PodNetworkStatus `json:"podNetwork,omitempty"`
	Upstreams  []UpstreamStatus  `json:"upstreams"`
	// Pods holds the pods on the node, or its containers, or the addresses that have called a plain listener.
	Pods []PodStatus `json:"pods"`
}

// Setting returns the value of a flag, named without its dashes.
func (s *Status) Setting(name string) string {
	for _, setting := range s.Settings {
		if setting.Name == name {
			return setting.Value
		}
	}
	return ""
}

// Setting is a flag's value in force.
type Setting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
	// Source is flag, environment or default.
	Source string `json:"source"`
}

// PolicyStatus describes the policy in force.
type PolicyStatus struct {
	Source string    `json:"source"`
	Hash   string    `json:"hash,omitempty"`
	Rules  int       `json:"rules"`
	Loaded time.Time `json:"loaded,omitzero"`
	// Rejected is why a newer version is not in force.
	Rejected string `json:"rejected,omitempty"`
	// Broken has the faults of included files, for which the policy in force refuses some pods.
	Broken string `json:"broken,omitempty"`
}

// The ways in which callers are recognised.
const (
	CallersStatic   = "static"
	CallersCNICache = "cni-cache"
)

// CallersStatus says how callers are recognised.
type CallersStatus struct {
	Mode string `json:"mode"`
	// Fault is why the API server is not being watched.
	Fault      string    `json:"fault,omitempty"`
	FaultSince time.Time `json:"faultSince,omitzero"`
	// CacheFault is why the CNI cache cannot be read.
	CacheFault string `json:"cacheFault,omitempty"`
}

// InterceptStatus describes the fence, which keeps pods from the real service.
type InterceptStatus struct {
	// Enabled is false with --intercept none, and after a removal.
	Enabled bool `json:"enabled"`
	Intact  bool `json:"intact"`
	// Fault is why the rules are not intact.
	Fault        string        `json:"fault,omitempty"`
	MissingParts []MissingPart `json:"missingGuards,omitempty"`
	// Uplink is nil where the uplink guard is not installed.
	Uplink *UplinkGuard `json:"uplinkGuard,omitempty"`
}

// PodNetworkStatus describes the listeners in pods' network namespaces.
type PodNetworkStatus struct {
	// Entered counts the namespaces in which the proxy listens.
	Entered int `json:"entered"`
	// Fault is why the proxy can serve no pod at all.
	Fault    string        `json:"fault,omitempty"`
	Unserved []UnservedPod `json:"unserved,omitempty"`
}

// UnservedPod is a running pod whose requests do not reach the proxy.
type UnservedPod struct {
	// Pod is NAMESPACE/POD or, if no pod is known, the path of the network namespace.
	Pod    string `json:"pod"`
	Reason string `json:"reason"`
}

// Reach is the outcome of a request that the proxy sent to the metadata address
// from inside a pod's network namespace.
type Reach struct {
	// Reached is whether the proxy itself got that request.
	Reached bool   `json:"reached"`
	Detail  string `json:"detail"`
}

// MissingPart is a protection that the node does not have.
type MissingPart struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

// UpstreamStatus is the health of a service that the proxy calls.
type UpstreamStatus struct {
	Service providers.Service `json:"service"`
	// Healthy is whether the latest call got an answer, even a refusal.
	Healthy     bool      `json:"healthy"`
	Calls       int       `json:"calls"`
	Failures    int       `json:"failures"`
	LastSuccess time.Time `json:"lastSuccess,omitzero"`
	LastFailure time.Time `json:"lastFailure,omitzero"`
	LastError   string    `json:"lastError,omitempty"`
}

// PodStatus is a caller with its identity.
type PodStatus struct {
	providers.Caller
	HostNetwork bool `json:"hostNetwork,omitempty"`
	// RuntimeClass may name a runtime with a network stack of its own, such as gVisor or Kata.
	RuntimeClass string                       `json:"runtimeClass,omitempty"`
	Rule         string                       `json:"rule,omitempty"`
	Credentials  []providers.CredentialStatus `json:"credentials,omitempty"`
	// Clouds has the home cloud, then each federated one in which an identity is named.
	Clouds []CloudStatus `json:"clouds,omitempty"`
	// Overridden describes each annotation that names an identity in vain.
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

// Forgotten is what forget dropped.
type Forgotten struct {
	Identity    string `json:"identity"`
	Credentials int    `json:"credentials"`
}

// Explanation says what one caller gets, and why. It holds no secret.
type Explanation struct {
	Target string `json:"target"`
	// Known is false for an address that is no one pod's.
	Known bool `json:"known"`
	// Recognised says, what leads to the caller, or why nothing does.
	Recognised []string `json:"recognised"`
	// Reach is nil for a caller whose network namespace is not known.
	Reach *Reach `json:"reach,omitempty"`
	PodStatus
	Rules    []RuleStep       `json:"rules"`
	Grant    *providers.Grant `json:"grant,omitempty"`
	Refusals []Refused        `json:"refusals"`
}

// RuleStep is one rule that was tried.
type RuleStep struct {
	Rule    string `json:"rule"`
	Matched bool   `json:"matched"`
	Outcome string `json:"outcome"`
}

// Refused is a refusal that a caller got, with its repeats.
type Refused struct {
	providers.Refusal
	// Request is the method and path of the first.
	Request string    `json:"request,omitempty"`
	Count   int       `json:"count"`
	First   time.Time `json:"first"`
	Last    time.Time `json:"last"`
}

// ErrNotRunning means that no proxy serves from the state directory.
var ErrNotRunning = errors.New("no proxy is running")
