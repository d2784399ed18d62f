package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Output is the -o flag of a command that prints a report.
type Output struct{ name string }

// AddOutputFlag adds -o.
func AddOutputFlag(cmd *cobra.Command) *Output {
	out := &Output{}
	ChoiceFlag(cmd, &out.name, "output", "o", "output format", "text", "json")
	return out
}

// Print writes a report as JSON, or as text by calling the given function. It escapes
// control characters in the text, because reports quote what the authors of pods wrote.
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

// logInterval is the least time between two lines of progress, if they do not go to a terminal.
const logInterval = 2 * time.Second

// Progress shows how far a long task has come. On a terminal it rewrites one
// line. Elsewhere it writes a new line now and then.
type Progress struct {
	out      io.Writer
	terminal bool

	mu    sync.Mutex
	shown time.Time
}

// NewProgress returns a progress display on out, which is standard error.
func NewProgress(out io.Writer) *Progress {
	file, isFile := out.(*os.File)
	return &Progress{out: out, terminal: isFile && term.IsTerminal(int(file.Fd()))}
}

// Show displays the text. It may be called from any goroutine.
func (p *Progress) Show(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.terminal {
		fmt.Fprintf(p.out, "\r%-70.70s", text)
	} else if time.Since(p.shown) >= logInterval {
		p.shown = time.Now()
		fmt.Fprintln(p.out, text)
	}
}

// Clear takes the line off a terminal.
func (p *Progress) Clear() {
	if p.terminal {
		fmt.Fprintf(p.out, "\r%70s\r", "")
	}
}
