package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

func newExplainCommand() *cobra.Command {
	var stateDir upgrade.Dir
	cmd := &cobra.Command{
		Use:   "explain NAMESPACE/POD|ADDRESS",
		Short: "Say what a pod gets from the proxy, and why",
		Long: `Explain asks the proxy on the pod's node how it recognises the pod, which rules it
tried, what it granted, what state the credentials are in, and what it refused
recently. The answer comes from the code that serves requests, and holds no secret.`,
		Example: `  kubectl -n kube-system exec imds-proxy-x7k2p -- imds-proxy explain payments/api-0
  sudo imds-proxy explain 192.0.2.7 -o json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one caller, as NAMESPACE/POD or by its IP address")
			}
			return nil
		},
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	addStateDirFlag(cmd, &stateDir)
	out := cli.AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		explanation, err := daemon.FetchExplanation(cmd.Context(), stateDir, tidy(args[0]))
		if err != nil {
			return err
		}
		return out.Print(cmd, explanation, explanation.Print)
	}
	return cmd
}
