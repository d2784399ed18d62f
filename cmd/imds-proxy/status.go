package main

import (
	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

func newStatusCommand() *cobra.Command {
	var stateDir upgrade.Dir
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the running proxy's settings, policy, pods and upstreams",
		Example: `  kubectl -n kube-system exec imds-proxy-x7k2p -- imds-proxy status
  sudo imds-proxy status -o json`,
		Args: cobra.NoArgs,
	}
	addStateDirFlag(cmd, &stateDir)
	out := cli.AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := daemon.FetchStatus(cmd.Context(), stateDir)
		if err != nil {
			return err
		}
		return out.Print(cmd, status, status.Print)
	}
	return cmd
}
