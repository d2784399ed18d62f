package cli

import (
	"context"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Cluster is how the kubectl plugin reaches one, once its flags have been parsed.
// With the zero value, commands take --kubeconfig and --context.
type Cluster struct {
	REST func() (*rest.Config, error)
	// ProxyStatus asks the proxy in a pod for its status.
	ProxyStatus func(ctx context.Context, proxy *inventory.Pod) (*report.Status, error)
}

// PortableCommands returns the commands that need no node, which the plugin has too.
func PortableCommands(cluster Cluster) []*cobra.Command {
	return []*cobra.Command{newCheckCommand(), newPlanCommand(cluster), newMigrateCommand(cluster), newVersionCommand()}
}

// connector returns the function by which a command gets its client.
func (c Cluster) connector(cmd *cobra.Command) func() (*kube.Client, error) {
	var config kube.Config
	if c.REST == nil {
		cmd.Flags().StringVar(&config.Kubeconfig, "kubeconfig", "", "kubeconfig `FILE` (default $KUBECONFIG, then ~/.kube/config)")
		cmd.Flags().StringVar(&config.Context, "context", "", "the kubeconfig's context, if not its current one")
	}
	return func() (_ *kube.Client, err error) {
		if c.REST != nil {
			if config.REST, err = c.REST(); err != nil {
				return nil, err
			}
		}
		return kube.New(config)
	}
}
