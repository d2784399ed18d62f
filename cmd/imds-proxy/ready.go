package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

func newReadyCommand() *cobra.Command {
	var stateDir upgrade.Dir
	var instance string
	cmd := &cobra.Command{
		Use:   "ready",
		Short: "Exit with 0 if the proxy is ready to answer pods",
		Long: `Ready asks the process that answers pods whether it is ready. With --instance, the
process must also have that ID. During an upgrade two processes share the node's ports,
so an answer from /readyz could come from the old process.`,
		Example: `  imds-proxy ready --instance "$POD_UID"`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			state, err := daemon.FetchReadiness(cmd.Context(), stateDir)
			switch {
			case err != nil:
				return err
			case instance != "" && state.Instance != instance:
				return fmt.Errorf("instance %q answers pods, and %q has not taken over; its log says what it waits for", state.Instance, instance)
			case !state.Ready:
				return fmt.Errorf("waiting for %s", strings.Join(state.Waiting, ", "))
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), "ready")
			return err
		},
	}
	addStateDirFlag(cmd, &stateDir)
	addInstanceFlag(cmd, &instance)
	return cmd
}
