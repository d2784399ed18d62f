package clouds

import (
	"strings"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

func gcp() Cloud {
	return Cloud{
		Name:          providers.GCP,
		FederatedOnly: "Google Compute Engine",
		// The vendor would not do: it is the same for a Chromebook.
		signs:        []sign{{"product_name", "google compute engine"}},
		ServeFlags:   gcpFlags,
		SidecarFlags: gcpSidecar,
		Audiences:    func(cfg providers.Config) []string { return []string{cfg.GCP.Audience()} },
		AudienceFlag: "gcp-workload-identity-provider",
		Advice: Advice{
			Service: "Google's STS", EndpointFlag: "gcp-sts-endpoint", Algorithms: []string{"RS256", "ES256"}, TakesUploadedKeys: true,
			Fix: "Allow the node to reach it and iamcredentials.googleapis.com, or set HTTPS_PROXY or --gcp-sts-endpoint.",
		},
	}
}

func gcpFlags(flags *pflag.FlagSet, settings *providers.Config) {
	cfg := &settings.GCP
	flags.StringVar(&cfg.WorkloadIdentityProvider, "gcp-workload-identity-provider", "",
		"`NAME` of the cluster at Google: projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME")
	flags.StringVar(&cfg.ProjectID, "gcp-project-id", "", "`ID` of the project that Google's clients take for their default")
	URLFlag(flags, &cfg.STSEndpoint, "gcp-sts-endpoint", "`URL` of Google's STS (default: Google's)")
	URLFlag(flags, &cfg.IAMEndpoint, "gcp-iam-endpoint", "`URL` of IAM Credentials (default: Google's)")
}

func gcpSidecar(flags *pflag.FlagSet, settings *providers.Config) Sidecar {
	var account string
	flags.StringVar(&account, "gcp-service-account", "", "`EMAIL` of the Google service account to impersonate, or direct; needs --token-file")
	gcpFlags(flags, settings)
	return Sidecar{
		Cloud: providers.GCP, IdentityFlags: []string{"gcp-service-account"},
		Grant: func(rule *policy.Rule, _ bool) {
			if rule.GCP = (&policy.GCP{ServiceAccount: account}); account == string(providers.ViaDirect) {
				rule.GCP = &policy.GCP{Via: providers.ViaDirect}
			}
		},
		Check: func(policy.Rule) error { return nil },
		Variables: func(origin string) ([]string, error) {
			// Python's client looks for the server at the second, and gcloud reads only the third.
			host := strings.TrimPrefix(origin, "http://")
			return []string{"GCE_METADATA_HOST=" + host, "GCE_METADATA_IP=" + host, "GCE_METADATA_ROOT=" + host}, nil
		},
	}
}
