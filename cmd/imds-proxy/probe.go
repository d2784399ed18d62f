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
		Short: "Try the metadata address from inside a pod, as 'kubectl imds-proxy verify' does",
		Long: `Probe says whether the proxy answers this pod, and nothing else does. It reads none
of the node's secrets. The verdict is in its output: it exits 0 once it has one.`,
		Example: "  docker run --rm IMAGE probe",
		Args:    cobra.NoArgs,
	}
	var cfg probe.Config
	var federated []string
	cmd.Flags().StringVar(&cfg.PodUID, "pod-uid", "", "`UID` that the proxy must know this pod by")
	cmd.Flags().StringSliceVar(&federated, "federate", nil, "`LIST` of the clouds that the proxy federates")
	cmd.Flags().DurationVar(&cfg.Timeout, "timeout", 5*time.Second, "how long an answer may take")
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
