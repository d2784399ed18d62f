package report

import (
	"fmt"
	"io"
)

// Result is the verdict of one of doctor's checks.
type Result string

// The results. Only a Failure means that pods are being harmed.
const (
	OK         Result = "ok"
	Warning    Result = "warning"
	Failure    Result = "failure"
	NotChecked Result = "not checked"
)

// Finding is what one check found.
type Finding struct {
	Check  string `json:"check"`
	Result Result `json:"result"`
	// Summary is one line. For NotChecked it says why.
	Summary  string   `json:"summary"`
	Evidence []string `json:"evidence,omitempty"`
	// Fix holds lines to paste into a shell; those that are advice start with #.
	Fix []string `json:"fix,omitempty"`
}

// WithFix returns a copy that has these lines as its fix.
func (f Finding) WithFix(lines ...string) Finding {
	f.Fix = lines
	return f
}

// Print writes the finding as text.
func (f Finding) Print(w io.Writer) {
	fmt.Fprintf(w, "%-11s  %-18s  %s\n", f.Result, f.Check, f.Summary)
	for _, line := range f.Evidence {
		fmt.Fprintf(w, "%13s- %s\n", "", line)
	}
	if len(f.Fix) > 0 {
		fmt.Fprintf(w, "%13sFix:\n", "")
	}
	for _, line := range f.Fix {
		fmt.Fprintf(w, "%15s%s\n", "", line)
	}
}

// Diagnosis is what doctor found on one node.
type Diagnosis struct {
	Checks []Finding `json:"checks"`
}

// Failed names the checks that failed.
func (d Diagnosis) Failed() (checks []string) {
	for _, f := range d.Checks {
		if f.Result == Failure {
			checks = append(checks, f.Check)
		}
	}
	return checks
}

// Print writes every finding as text.
func (d Diagnosis) Print(w io.Writer) {
	for _, f := range d.Checks {
		f.Print(w)
	}
}
