package main

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/cmd/internal/fleet"
)

func newForgetCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	return askNodes(&cobra.Command{
		Use:   "forget IDENTITY",
		Short: "Drop what every node has cached for an identity",
		Long: `Forget makes every node fetch an identity's credentials afresh, as after they were
revoked. Pods keep what they already have. It exits 1 if a proxy does not answer,
since that node may still serve the old ones.`,
		Example: "  kubectl imds-proxy forget arn:aws:iam::111122223333:role/payments-api",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || strings.TrimSpace(args[0]) == "" {
				return errors.New("name one identity, as 'kubectl imds-proxy identities' lists it")
			}
			return nil
		},
	}, kubectl, answerTimeout, func(ctx context.Context, f *fleet.Fleet, args []string) (result, error) {
		return f.Forget(ctx, strings.TrimSpace(args[0]))
	})
}
