package main

import (
	"errors"
	"fmt"
	"regexp"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/aws"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

func awsCloud() cloud {
	var role string
	return cloud{
		Cloud:         aws.Cloud(),
		addServeFlags: addAWSServeFlags,
		doctorFlags:   []string{"aws-sts-endpoint", "aws-token-audience"},
		addSidecarFlags: func(flags *pflag.FlagSet, settings *providers.Config) {
			flags.StringVar(&role, "aws-role", "", "`ROLE` to serve: an ARN, or the name of a role in the machine's account")
			addAWSFlags(flags, &settings.AWS, "the machine's, or $AWS_REGION if there is no upstream")
		},
		identityFlags: []string{"aws-role"},
		grant: func(rule *policy.Rule, fromFile bool) {
			rule.AWS = &policy.AWS{Role: role}
			if fromFile {
				rule.AWS.Via = providers.ViaWebIdentity
			}
		},
		checkSidecar: checkAWSSidecar,
		variables:    awsVariables,
	}
}

// addAWSFlags adds the flags that serve and the sidecar share.
func addAWSFlags(flags *pflag.FlagSet, cfg *providers.AWSConfig, defaultRegion string) {
	flags.StringVar(&cfg.Region, "aws-region", "", "AWS `REGION` (default: "+defaultRegion+")")
	flags.Var(urlValue{&cfg.STSEndpoint}, "aws-sts-endpoint", "`URL` of AWS STS (default: the region's endpoint)")
	flags.StringVar(&cfg.BaseRoleARN, "aws-base-role-arn", "", "`ARN` prefix for roles that are given by name alone (default: the machine's account)")
}

func addAWSServeFlags(flags *pflag.FlagSet, settings *providers.Config) {
	cfg := &settings.AWS
	addAWSFlags(flags, cfg, "the node's")
	flags.StringVar(&cfg.IntermediateRole, "aws-intermediate-role", "", "`ROLE` that the node assumes first, and then uses to assume pods' roles")
	flags.StringVar(&cfg.TokenAudience, "aws-token-audience", "sts.amazonaws.com", "`AUDIENCE` of the service account tokens that are sent to AWS STS")
	flags.StringVar(&cfg.ClusterARN, "aws-cluster-arn", "", "`ARN` of the EKS cluster, which fills the cluster's tags in rules that set sessionTags")
	flags.BoolVar(&cfg.IdentityDocument, "aws-identity-document", false,
		"with --federate aws, also serve an instance identity document, from which the Java and .NET SDKs read the region")
}

func checkAWSSidecar(rule policy.Rule, settings providers.Config) error {
	switch {
	case settings.Upstream != nil:
	case settings.AWS.Region == "":
		return errors.New("without a metadata service nothing tells the region; give --aws-region")
	case rule.AWS != nil && rule.AWS.Via == providers.ViaWebIdentity && !policy.IsARN(rule.AWS.Role) && settings.AWS.BaseRoleARN == "":
		return fmt.Errorf("without a metadata service nothing tells the account of the role %q; give its whole ARN", rule.AWS.Role)
	}
	return nil
}

func awsVariables(origin string, settings providers.Config) ([]string, error) {
	variables, region := []string{"AWS_EC2_METADATA_SERVICE_ENDPOINT=" + origin}, settings.AWS.Region
	// A shell may evaluate the output.
	if !regexp.MustCompile(`^[a-z0-9-]*$`).MatchString(region) {
		return nil, fmt.Errorf("--aws-region %q is not a region, such as eu-west-1", region)
	}
	if region != "" {
		variables = append(variables, "AWS_REGION="+region, "AWS_DEFAULT_REGION="+region)
	}
	return variables, nil
}
