package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/cmd/internal/plan"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

var errChanges = errors.New("the policy would change what workloads get")

// ExitCode is the status for a program whose command returned err.
func ExitCode(err error) int {
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errChanges):
		return 2
	}
	return 1
}

func newPlanCommand(cluster Cluster) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "plan --policy FILE [--against FILE]",
		Short: "Show which workloads would gain, lose or change an identity or a path",
		Long: `Plan decides every workload of a cluster under two policies, as the nodes would, and
prints the differences as a table for a pull request. It changes nothing, and exits
0 with no change, 2 with changes, and 1 on an error.

The settings are the installed proxy's, unless a flag gives one. With --values, the
new policy has the settings in those files, so give all that helm gets.`,
		Example: `  imds-proxy plan --policy policy.yaml
  imds-proxy plan -f values.yaml -f payments.yaml > comment.md
  imds-proxy plan --context prod --policy policy.yaml --against main/policy.yaml -o json`,
		Args: refuseBareFile,
	}
	var (
		proposed = checkFlags{callers: "kubernetes"}
		against  string
		options  plan.Options
	)
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&proposed.path, "policy", "", "the policy `FILE`, or - for standard input")
	flags.StringSliceVarP(&proposed.values, "values", "f", nil, "a `FILE` of the chart's values, in place of --policy; repeatable, and later files win")
	flags.StringVar(&against, "against", "", "the policy `FILE` to compare with (default: the cluster's)")
	connect := cluster.connector(cmd)
	AddProxyNamespaceFlag(cmd, &options.ProxyNamespace)
	flags.StringVar(&options.DaemonSet, "daemonset", "", "`NAME` of the proxy's DaemonSet, if there are several")
	flags.StringVar(&options.Settings.Provider, "provider", "", "`CLOUD` of the nodes, or none")
	flags.StringSliceVar(&options.Settings.Federate, "federate", nil, "`LIST` of the federated clouds")
	flags.StringSliceVar(&options.Settings.Annotations, "annotations", nil, "`LIST` of the annotations that may name an identity")
	flags.StringVar(&options.Settings.BaseRoleARN, "aws-base-role-arn", "", "`ARN` prefix that completes bare role names")
	out := AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := loadPlanned(cmd, &proposed, against, &options); err != nil {
			return err
		}
		client, err := connect()
		if err != nil {
			return err
		}
		progress := NewProgress(cmd.ErrOrStderr())
		options.Progress, options.ProxyStatus = progress.Show, cluster.ProxyStatus
		report, err := plan.Make(cmd.Context(), client, options)
		progress.Clear()
		if err != nil {
			return err
		}
		if err := out.Print(cmd, report, report.Print); err != nil || report.Changed == 0 {
			return err
		}
		cmd.SilenceErrors = true // the report has said it
		return errChanges
	}
	return cmd
}

// loadPlanned refuses a new policy with a broken include, as check does. The old
// one may have one: its namespaces are refused, and the new policy may mend that.
func loadPlanned(cmd *cobra.Command, proposed *checkFlags, against string, into *plan.Options) error {
	rules, settings, err := proposed.load(cmd.InOrStdin())
	if faults, invalid := errors.AsType[policy.Faults](err); invalid {
		return fmt.Errorf("the policy is not valid:\n%w", faults)
	} else if err != nil {
		return err
	}
	if into.Policy = rules; len(proposed.values) > 0 {
		into.Values = &settings
	}
	if against == "-" {
		into.Against, err = policy.Read("stdin", cmd.InOrStdin())
	} else if against != "" {
		into.Against, err = policy.Load(against)
	}
	if err != nil {
		return fmt.Errorf("--against:\n%w", err)
	}
	return nil
}
