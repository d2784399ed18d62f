package clouds

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

func aws() Cloud {
	return Cloud{
		Name: providers.AWS,
		// The second is for instance types before Nitro.
		signs:        []sign{{"sys_vendor", "amazon ec2"}, {"bios_version", "amazon"}},
		ServeFlags:   awsServeFlags,
		SidecarFlags: awsSidecar,
		Audiences: func(cfg providers.Config) []string {
			return []string{cmp.Or(cfg.AWS.TokenAudience, "sts.amazonaws.com")}
		},
		AudienceFlag: "aws-token-audience",
		Advice: Advice{
			Service: "STS", EndpointFlag: "aws-sts-endpoint", HopLimit: true,
			Fix: "Allow the node to reach it, or add a VPC endpoint for STS, or set HTTPS_PROXY or --aws-sts-endpoint.",
		},
	}
}

func awsServeFlags(flags *pflag.FlagSet, settings *providers.Config) {
	cfg := &settings.AWS
	flags.StringVar(&cfg.Region, "aws-region", "", "AWS `REGION` (default: the node's)")
	URLFlag(flags, &cfg.STSEndpoint, "aws-sts-endpoint", "`URL` of STS (default: the node's region's)")
	flags.StringVar(&cfg.BaseRoleARN, "aws-base-role-arn", "", "`ARN` prefix that completes bare role names (default: the node's account)")
	flags.StringVar(&cfg.IntermediateRole, "aws-intermediate-role", "", "`ROLE` to assume first, and to assume pods' roles from")
	flags.StringVar(&cfg.TokenAudience, "aws-token-audience", "sts.amazonaws.com", "`AUDIENCE` of the service account tokens shown to STS")
	flags.StringVar(&cfg.ClusterARN, "aws-cluster-arn", "", "`ARN` of the EKS cluster, for the cluster tags of sessionTags")
	flags.BoolVar(&cfg.IdentityDocument, "aws-identity-document", false, "have a federated AWS serve an identity document, from which Java and .NET take the region")
}

func awsSidecar(flags *pflag.FlagSet, settings *providers.Config) Sidecar {
	var role string
	cfg := &settings.AWS
	flags.StringVar(&role, "aws-role", "", "`ROLE` to serve: an ARN, or a name in the machine's account")
	flags.StringVar(&cfg.Region, "aws-region", "", "AWS `REGION` (default: the machine's; without an upstream, $AWS_REGION)")
	URLFlag(flags, &cfg.STSEndpoint, "aws-sts-endpoint", "`URL` of STS (default: the region's)")
	flags.StringVar(&cfg.BaseRoleARN, "aws-base-role-arn", "", "`ARN` prefix that completes bare role names (default: the machine's account)")
	return Sidecar{
		Cloud: providers.AWS, IdentityFlags: []string{"aws-role"},
		Grant: func(rule *policy.Rule, exchanged bool) {
			if rule.AWS = (&policy.AWS{Role: role}); exchanged {
				rule.AWS.Via = providers.ViaWebIdentity
			}
		},
		Complete: func() {
			if settings.Upstream == nil {
				cfg.Region = cmp.Or(cfg.Region, os.Getenv("AWS_REGION"))
			}
		},
		Check: func(rule policy.Rule) error {
			switch {
			case settings.Upstream != nil:
			case cfg.Region == "":
				return errors.New("without a metadata service nothing tells the region; give --aws-region")
			case rule.AWS != nil && rule.AWS.Via == providers.ViaWebIdentity && !policy.IsARN(rule.AWS.Role) && cfg.BaseRoleARN == "":
				return fmt.Errorf("without a metadata service nothing tells the account of the role %q; give its whole ARN", rule.AWS.Role)
			}
			return nil
		},
		Variables: func(origin string) ([]string, error) {
			variables := []string{"AWS_EC2_METADATA_SERVICE_ENDPOINT=" + origin}
			if !regexp.MustCompile(`^[a-z0-9-]*$`).MatchString(cfg.Region) {
				return nil, fmt.Errorf("--aws-region %q is not a region, such as eu-west-1", cfg.Region)
			}
			if cfg.Region != "" {
				variables = append(variables, "AWS_REGION="+cfg.Region, "AWS_DEFAULT_REGION="+cfg.Region)
			}
			return variables, nil
		},
	}
}
