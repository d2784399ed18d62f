package cli

import (
	"bytes"
	"encoding/json"
	"io"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Output is the -o flag of a command that reports.
type Output struct{ name string }

// AddOutputFlag adds -o.
func AddOutputFlag(cmd *cobra.Command) *Output {
	out := &Output{}
	ChoiceFlag(cmd, &out.name, "output", "o", "output format", "text", "json")
	return out
}

// Print writes a report as JSON, or as text has it. Reports quote what pod
// authors wrote, so no control character in them reaches the terminal.
func (o *Output) Print(cmd *cobra.Command, value any, text func(io.Writer)) error {
	if o.name == "json" {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(value)
	}
	var page bytes.Buffer
	text(&page)
	_, err := io.WriteString(cmd.OutOrStdout(), report.EscapeLines(page.String()))
	return err
}
