package providers

import "net/url"

// AWSConfig holds the settings that only AWS reads.
type AWSConfig struct {
	// Region is empty to use the region of the node's identity document. Without an upstream there is
	// no identity document, so Region must be set.
	Region string
	// STSEndpoint is nil to use the STS of the node's region.
	STSEndpoint *url.URL
	// BaseRoleARN is empty to use the account of the node's identity document.
	BaseRoleARN string
	// IntermediateRole, if set, is assumed first and makes every AssumeRole call.
	IntermediateRole string
	// TokenAudience is the audience of the tokens sent to STS. Default: sts.amazonaws.com.
	TokenAudience string
	// ClusterARN, if set, adds EKS Pod Identity's cluster tags to tagged sessions.
	ClusterARN string
	// IdentityDocument makes a federated AWS serve an identity document, which
	// holds only the region.
	IdentityDocument bool
}

// AWSIdentity is the role that a caller was granted.
type AWSIdentity struct {
	Via Via `json:"via"`
	// Role is a whole ARN; it is empty with ViaNode.
	Role       string `json:"role,omitempty"`
	ExternalID string `json:"-"`
	// SessionPerPod names the session after the pod, not its service account.
	SessionPerPod bool `json:"sessionPerPod,omitempty"`
	// SessionName, if set, is the session's whole name.
	SessionName string   `json:"sessionName,omitempty"`
	SessionTags bool     `json:"sessionTags,omitempty"`
	PolicyARNs  []string `json:"policyArns,omitempty"`
}
