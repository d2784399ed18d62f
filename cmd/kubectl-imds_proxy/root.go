package main

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/cmd/internal/fleet"
	"github.com/imds-proxy/imds-proxy/providers"
)

// newCommand returns the plugin's command.
func newCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "kubectl-imds_proxy",
		Short: "Ask every node's imds-proxy, and review a policy before it is applied",
		Long: `The plugin asks the proxies through the API server, as kubectl exec does, so it
needs no route to the nodes. It finds them by the chart's labels.`,
		Annotations:  map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl imds-proxy"},
		SilenceUsage: true,
	}
	root.SetErrPrefix("imds-proxy:")
	root.SetFlagErrorFunc(cli.ExplainFlagError)
	kubectl := genericclioptions.NewConfigFlags(true)
	kubectl.AddFlags(root.PersistentFlags())
	completeKubectlFlags(root, kubectl)
	// The commands' own flags would be lost among kubectl's.
	root.SetUsageTemplate(strings.NewReplacer(
		"Global Flags:\n{{.InheritedFlags.FlagUsages | trimTrailingWhitespaces}}",
		"It also takes kubectl's flags, such as --context, --namespace and --as.").Replace(root.UsageTemplate()))

	root.AddCommand(newStatusCommand(kubectl), newDoctorCommand(kubectl), newExplainCommand(kubectl),
		newIdentitiesCommand(kubectl), newVerifyCommand(kubectl), newForgetCommand(kubectl))
	cluster := cli.Cluster{REST: kubectl.ToRESTConfig, DescribeNode: func(ctx context.Context, proxyNamespace, node string) (*providers.Node, error) {
		config, err := kubectl.ToRESTConfig()
		if err != nil {
			return nil, err
		}
		return fleet.DescribeNode(ctx, fleet.Config{REST: config, ProxyNamespace: proxyNamespace, Parallel: 1, Timeout: answerTimeout, Progress: func(string) {}}, node)
	}}
	for _, cmd := range cli.PortableCommands(cluster) {
		cmd.Example = strings.NewReplacer(" imds-proxy ", " kubectl imds-proxy ", "(imds-proxy ", "(kubectl imds-proxy ").Replace(cmd.Example)
		root.AddCommand(cmd)
	}
	return root
}
