package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/cmd/internal/migrate"
)

func newMigrateCommand(cluster Cluster) *cobra.Command {
	var options migrate.Options
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Write chart values that let today's pods keep their access",
		Long: `Migrate reads a cluster and changes nothing. It starts from kube2iam, kiam or
aad-pod-identity if it finds one, and otherwise from the installed imds-proxy's policy,
if there is one. It adds deny rules for the pods that a NetworkPolicy keeps from the
metadata address, and nestedContainers for privileged pods that get an identity.

The output is a values file. Its comments list the namespace annotations to add
first, every pod that would still differ, and the network policies to check.`,
		Example: `  imds-proxy migrate > values.yaml
  imds-proxy migrate --context prod --aws-base-role-arn arn:aws:iam::111122223333:role/
  imds-proxy migrate -o json | jq -r '.namespaceAnnotations[].command'`,
		Args: cobra.NoArgs,
	}
	source := addClusterFlags(cmd, cluster)
	cmd.Flags().StringVar(&options.BaseRoleARN, "aws-base-role-arn", "", "the base `ARN` that the old tool discovers on the nodes, for an exact plan")
	ChoiceFlag(cmd, &options.From, "from", "", "the old tool", migrate.Auto, migrate.Kube2iam, migrate.Kiam, migrate.AADPodIdentity, migrate.None)
	out := AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		report, err := readCluster(cmd, source, options, migrate.Make)
		if err != nil {
			return err
		}
		text, err := report.Text()
		if err != nil {
			return err
		}
		cmd.PrintErrf("old tool: %s; %d of %d pods would differ; %d namespaces need an annotation first; %d deny egress by default\n",
			report.Tool, len(report.Differences), report.Pods, len(report.Annotations), len(report.DefaultDeny))
		return out.Print(cmd, report, func(w io.Writer) { _, _ = w.Write(text) })
	}
	return cmd
}
