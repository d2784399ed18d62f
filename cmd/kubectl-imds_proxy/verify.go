package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/cmd/internal/fleet"
)

// podTimeout leaves time to pull the image.
const podTimeout = 2 * time.Minute

func newVerifyCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Prove from real pods that their requests reach the proxy, and nothing else",
		Long: `Verify starts a short-lived, unprivileged pod of the proxy's image on a node of each
kind, and reports from there: served as itself, refused, hanging, or reaching the
real service. It reads none of the node's secrets, and removes its pods, also when
interrupted. It exits 1 on a bypass, and on any other failure.

With a service account that has identities, the pod also fetches each cloud's
credentials, and discards them.`,
		Example: `  kubectl imds-proxy verify
  kubectl imds-proxy verify -n payments --service-account api --all-nodes`,
		Args: cobra.NoArgs,
	}
	var options fleet.VerifyOptions
	cmd.Flags().StringVar(&options.ServiceAccount, "service-account", "default", "`NAME` of the pods' service account")
	cmd.Flags().StringVar(&options.Image, "image", "", "`IMAGE` of the pods (default: that of each node's proxy)")
	cmd.Flags().BoolVar(&options.AllNodes, "all-nodes", false, "try every node, not one of each kind")
	_ = cmd.RegisterFlagCompletionFunc("service-account", completeNames(kubectl, "serviceaccounts", true)) // the flag exists
	return askNodes(cmd, kubectl, podTimeout, func(ctx context.Context, f *fleet.Fleet, _ []string) (_ result, err error) {
		if options.Namespace, err = namespaceOf(kubectl); err != nil {
			return nil, err
		}
		return f.Verify(ctx, options)
	})
}
