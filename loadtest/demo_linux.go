package loadtest

import (
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/demo"
)

func newDemoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo [aws|azure|none]",
		Short: "Show what pods get before and after imds-proxy starts",
		Long: `Shows what three pods get from the metadata address before and after
imds-proxy starts, on AWS and on Azure. It also shows a pod served behind a firewall
that drops everything. It ends on a node in no cloud, where one pod has an identity
in all three. Every reply is checked: the exit code is 1 if one differs from
what the demo says.`,
		Example:   "  imds-lab demo\n  imds-lab demo azure",
		ValidArgs: demo.Clouds(),
		Args:      cobra.MatchAll(cobra.MaximumNArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, clouds []string) error {
			if len(clouds) == 0 {
				clouds = demo.Clouds()
			}
			colour := term.IsTerminal(int(os.Stdout.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
			return inLab(func() error { return demo.Run(cmd.OutOrStdout(), colour, clouds) })
		},
	}
}
