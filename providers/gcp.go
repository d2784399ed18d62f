package providers

import "net/url"

// GCP is Google Cloud, which is served only as a federated cloud or by a sidecar.
const GCP CloudName = "gcp"

// These are the ways to get an identity on Google. Both exchange a service account token.
const (
	ViaImpersonation Via = "impersonation"
	ViaDirect        Via = "direct"
)

// These are Google's services that issue tokens.
const (
	ServiceGCPSTS Service = "gcp-sts"
	ServiceGCPIAM Service = "gcp-iam"
)

// GCPConfig holds the settings that only Google reads.
type GCPConfig struct {
	// WorkloadIdentityProvider represents the cluster at Google. It has the form
	// projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME.
	WorkloadIdentityProvider string
	// ProjectID, if set, is the project that clients take for their default.
	ProjectID string
	// STSEndpoint and IAMEndpoint are nil to use Google's own endpoints.
	STSEndpoint, IAMEndpoint *url.URL
}

// Audience is the audience of the service account tokens that are sent to Google.
func (c GCPConfig) Audience() string { return "//iam.googleapis.com/" + c.WorkloadIdentityProvider }

// GCPIdentity is the identity on Google that a caller was granted.
type GCPIdentity struct {
	Via Via `json:"via"`
	// ServiceAccount is an email in lower case; it is empty with ViaDirect.
	ServiceAccount string `json:"serviceAccount,omitempty"`
}
