package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/report"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

func newForgetCommand() *cobra.Command {
	var stateDir upgrade.Dir
	cmd := &cobra.Command{
		Use:   "forget IDENTITY",
		Short: "Drop the cached credentials of an identity, for example after revoking them in the cloud",
		Long: `Forget has the proxy on this node drop what it has cached for an identity, named as
'imds-proxy status' shows it. Pods that still have the identity get new credentials.
Credentials that pods already hold stay valid until the cloud revokes them.

Neither an upgrade nor deleting the pods discards cached credentials at once.`,
		Example: `  sudo imds-proxy forget arn:aws:iam::111122223333:role/payments

  # On every node
  kubectl imds-proxy forget arn:aws:iam::111122223333:role/payments`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || tidy(args[0]) == "" {
				return errors.New("name one identity, such as a role's ARN or a client id; 'imds-proxy status' lists them")
			}
			return nil
		},
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	addStateDirFlag(cmd, &stateDir)
	out := cli.AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		forgotten, err := daemon.Forget(cmd.Context(), stateDir, tidy(args[0]))
		if err != nil {
			return err
		}
		return out.Print(cmd, forgotten, func(w io.Writer) {
			if forgotten.Credentials == 0 {
				fmt.Fprintf(w, "nothing is cached for %q on this node; 'imds-proxy status' lists the identities\n", forgotten.Identity)
				return
			}
			fmt.Fprintf(w, "dropped %s of %q\n", report.Count(forgotten.Credentials, "credential"), forgotten.Identity)
		})
	}
	return cmd
}
