package cli

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/term"
)

// logInterval spaces the lines of progress in a log.
const logInterval = 2 * time.Second

// Progress shows how far long work has come: on a terminal in one line that is
// rewritten, and elsewhere in a line now and then.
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

// Show may be called from any goroutine.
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
