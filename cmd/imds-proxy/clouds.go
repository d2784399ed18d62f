package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/aws"
	"github.com/imds-proxy/imds-proxy/providers/azure"
	"github.com/imds-proxy/imds-proxy/providers/gcp"
	"github.com/imds-proxy/imds-proxy/providers/relay"
)

// auto is the value of --provider that leaves the choice to the program.
const auto = "auto"

// allClouds lists the clouds that have identities.
func allClouds() providers.Clouds { return providers.Clouds{aws.Cloud(), azure.Cloud(), gcp.Cloud()} }

func cloudNames(clouds providers.Clouds) (names []string) {
	for _, cloud := range clouds {
		names = append(names, string(cloud.Name))
	}
	return names
}

// homeClouds lists the clouds that the node may be in, given --provider. The value auto never picks
// the cloud none, because an outage of the metadata service would look the same.
func homeClouds(provider string) providers.Clouds {
	if provider == string(providers.None) {
		return providers.Clouds{relay.Cloud()}
	}
	return slices.DeleteFunc(allClouds(), func(c providers.Cloud) bool {
		return c.FederatedOnly != "" || (provider != auto && provider != string(c.Name))
	})
}

// federatedClouds returns the clouds that --federate lists.
func federatedClouds(names []string) (federated providers.Clouds, _ error) {
	all := allClouds()
	for _, text := range names {
		switch name := providers.CloudName(strings.ToLower(strings.TrimSpace(text))); {
		case name == "" || name == providers.None || federated.Named(name).Name != "":
		case all.Named(name).Name == "":
			return nil, fmt.Errorf("%q is no cloud that imds-proxy knows; use a list of %s", name, strings.Join(cloudNames(all), ", "))
		default:
			federated = append(federated, all.Named(name))
		}
	}
	return federated, nil
}

// addAWSFlags adds the flags of AWS that serve and the sidecar share.
func addAWSFlags(flags *pflag.FlagSet, cfg *providers.AWSConfig, defaultRegion string) {
	flags.StringVar(&cfg.Region, "aws-region", "", "AWS `REGION` (default: "+defaultRegion+")")
	flags.Var(urlValue{&cfg.STSEndpoint}, "aws-sts-endpoint", "`URL` of AWS STS (default: the region's endpoint)")
	flags.StringVar(&cfg.BaseRoleARN, "aws-base-role-arn", "", "`ARN` prefix for roles that are given by name alone (default: the machine's account)")
}

func addAWSServeFlags(flags *pflag.FlagSet, cfg *providers.AWSConfig) {
	addAWSFlags(flags, cfg, "the node's")
	flags.StringVar(&cfg.IntermediateRole, "aws-intermediate-role", "", "`ROLE` that the node assumes first, and then uses to assume pods' roles")
	flags.StringVar(&cfg.TokenAudience, "aws-token-audience", "sts.amazonaws.com", "`AUDIENCE` of the service account tokens that are sent to AWS STS")
	flags.StringVar(&cfg.ClusterARN, "aws-cluster-arn", "", "`ARN` of the EKS cluster, which fills the cluster's tags in rules that set sessionTags")
	flags.BoolVar(&cfg.IdentityDocument, "aws-identity-document", false,
		"with --federate aws, also serve an instance identity document, from which the Java and .NET SDKs read the region")
}

func addAzureFlags(flags *pflag.FlagSet, cfg *providers.AzureConfig) {
	flags.Var(urlValue{&cfg.AuthorityHost}, "azure-authority-host",
		"`URL` of Microsoft Entra (default: that of the machine's Azure cloud, or else of the public cloud)")
	flags.StringVar(&cfg.TenantID, "azure-tenant-id", "", "`ID` of the Entra tenant, for identities that are not managed identities and name no tenant")
}

func addGCPFlags(flags *pflag.FlagSet, cfg *providers.GCPConfig) {
	flags.StringVar(&cfg.WorkloadIdentityProvider, "gcp-workload-identity-provider", "",
		"`NAME` of the Google workload identity provider that trusts the cluster: projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME")
	flags.StringVar(&cfg.ProjectID, "gcp-project-id", "", "`ID` of the project that Google's SDKs use by default")
	flags.Var(urlValue{&cfg.STSEndpoint}, "gcp-sts-endpoint", "`URL` of Google's STS (default: the public endpoint)")
	flags.Var(urlValue{&cfg.IAMEndpoint}, "gcp-iam-endpoint", "`URL` of Google's IAM Credentials API (default: the public endpoint)")
}
