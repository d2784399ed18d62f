// Package cli holds the subcommands, flags and output that imds-proxy and its kubectl plugin share.
package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// PortableCommands returns the commands that do not need to run on a node.
func PortableCommands(cluster Cluster) []*cobra.Command {
	return []*cobra.Command{newCheckCommand(), newPlanCommand(cluster), newMigrateCommand(cluster), newVersionCommand()}
}

// ExitCode is the exit status of a program whose command returned err.
func ExitCode(err error) int {
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errChanges):
		return 2
	}
	return 1
}

// Cluster holds the kubectl plugin's ways to reach a cluster. With the zero value, the commands get
// --kubeconfig and --context flags of their own.
type Cluster struct {
	REST func() (*rest.Config, error)
	// ProxyStatus asks the proxy in a pod for its status.
	ProxyStatus func(ctx context.Context, proxy *inventory.Pod) (*report.Status, error)
}

// clusterFlags are the flags of a command that reads a cluster.
type clusterFlags struct {
	Cluster
	config                    kube.Config
	proxyNamespace, daemonSet string
}

func addClusterFlags(cmd *cobra.Command, cluster Cluster) *clusterFlags {
	f := &clusterFlags{Cluster: cluster}
	if f.REST == nil {
		cmd.Flags().StringVar(&f.config.Kubeconfig, "kubeconfig", "", "kubeconfig `FILE` (default $KUBECONFIG, then ~/.kube/config)")
		cmd.Flags().StringVar(&f.config.Context, "context", "", "the kubeconfig's context, if not its current one")
	}
	AddProxyNamespaceFlag(cmd, &f.proxyNamespace)
	cmd.Flags().StringVar(&f.daemonSet, "daemonset", "", "`NAME` of the proxy's DaemonSet, if there are several")
	return f
}

// readCluster connects to the cluster, and shows progress while read runs.
func readCluster[Options, Report any](cmd *cobra.Command, f *clusterFlags, options Options,
	read func(context.Context, *inventory.Cluster, Options) (*Report, error),
) (_ *Report, err error) {
	if f.REST != nil {
		if f.config.REST, err = f.REST(); err != nil {
			return nil, err
		}
	}
	client, err := kube.New(f.config)
	if err != nil {
		return nil, err
	}
	progress := NewProgress(cmd.ErrOrStderr())
	defer progress.Clear()
	return read(cmd.Context(), &inventory.Cluster{Client: client, Progress: progress.Show, ProxyNamespace: f.proxyNamespace, DaemonSet: f.daemonSet}, options)
}
