package main

import (
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/cmd/internal/probe"
	"github.com/imds-proxy/imds-proxy/providers"
)

func newProbeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "probe",
		Short: "Test the metadata address from inside a pod; 'kubectl imds-proxy verify' runs this",
		Long: `Probe checks that the proxy answers this pod, and that the real metadata service does
not. It reads none of the node's secrets. The result is in its output, and it exits
with 0 whether the result is good or bad.`,
		Example: "  docker run --rm IMAGE probe",
		Args:    cobra.NoArgs,
	}
	var cfg probe.Config
	var federated []string
	cmd.Flags().StringVar(&cfg.PodUID, "pod-uid", "", "`UID` of this pod, to check that the proxy recognises the pod")
	cmd.Flags().StringSliceVar(&federated, "federate", nil, "`LIST` of the clouds in the proxy's --federate")
	cmd.Flags().DurationVar(&cfg.Timeout, "timeout", 5*time.Second, "how long to wait for each answer")
	out := cli.AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		for _, name := range federated {
			cfg.Federated = append(cfg.Federated, providers.CloudName(strings.ToLower(strings.TrimSpace(name))))
		}
		found := probe.Run(cmd.Context(), cfg)
		return out.Print(cmd, found, found.Print)
	}
	return cmd
}
