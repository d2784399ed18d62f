package cli

import (
	"fmt"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release is set by the linker: see the Makefile.
var release string

// Version is the version of this build.
func Version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

// VersionReport is what version prints.
type VersionReport struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  imds-proxy version -o json",
		Args:    cobra.NoArgs,
	}
	out := AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		report := VersionReport{Version(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
		return out.Print(cmd, report, func(w io.Writer) {
			fmt.Fprintf(w, "imds-proxy %s (%s, %s)\n", report.Version, report.Go, report.Platform)
		})
	}
	return cmd
}
