package main

import (
	"strings"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/gcp"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

func gcpCloud() cloud {
	var account string
	return cloud{
		Cloud:         gcp.Cloud(),
		addServeFlags: addGCPFlags,
		doctorFlags:   []string{"gcp-sts-endpoint", "gcp-workload-identity-provider"},
		addSidecarFlags: func(flags *pflag.FlagSet, settings *providers.Config) {
			flags.StringVar(&account, "gcp-service-account", "",
				"`EMAIL` of the Google service account to impersonate, or the word direct to impersonate none; needs --token-file")
			addGCPFlags(flags, settings)
		},
		identityFlags: []string{"gcp-service-account"},
		grant: func(rule *policy.Rule, _ bool) {
			rule.GCP = &policy.GCP{ServiceAccount: account}
			if account == string(providers.ViaDirect) {
				rule.GCP = &policy.GCP{Via: providers.ViaDirect}
			}
		},
		variables: gcpVariables,
	}
}

func addGCPFlags(flags *pflag.FlagSet, settings *providers.Config) {
	cfg := &settings.GCP
	flags.StringVar(&cfg.WorkloadIdentityProvider, "gcp-workload-identity-provider", "",
		"`NAME` of the Google workload identity provider that trusts the cluster: projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME")
	flags.StringVar(&cfg.ProjectID, "gcp-project-id", "", "`ID` of the project that Google's SDKs use by default")
	flags.Var(urlValue{&cfg.STSEndpoint}, "gcp-sts-endpoint", "`URL` of Google's STS (default: the public endpoint)")
	flags.Var(urlValue{&cfg.IAMEndpoint}, "gcp-iam-endpoint", "`URL` of Google's IAM Credentials API (default: the public endpoint)")
}

func gcpVariables(origin string, _ providers.Config) ([]string, error) {
	// Python's SDK looks for the server at GCE_METADATA_IP, and gcloud reads only GCE_METADATA_ROOT.
	host := strings.TrimPrefix(origin, "http://")
	return []string{"GCE_METADATA_HOST=" + host, "GCE_METADATA_IP=" + host, "GCE_METADATA_ROOT=" + host}, nil
}
