package plan

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// These limits keep the report within a comment on a pull request, which holds 65,536 characters.
const (
	maxTable = 60_000
	maxCell  = 400
)

// Report is the difference that a policy would make.
type Report struct {
	// Before and After are the policies' hashes.
	Before string `json:"before"`
	After  string `json:"after"`
	// Clouds has the home cloud first.
	Clouds []providers.CloudName `json:"clouds"`
	// Workloads and Pods count all that were compared. Changed counts the workloads that change.
	Workloads int `json:"workloads"`
	Pods      int `json:"pods"`
	Changed   int `json:"changed"`
	// Changes has the losses first.
	Changes []*Change `json:"changes"`
	Notes   []string  `json:"notes"`
}

// Effect is the direction of a change.
type Effect string

// These are the effects.
const (
	Loses   Effect = "loses"
	Changes Effect = "changes"
	Gains   Effect = "gains"
)

var worstFirst = []Effect{Loses, Changes, Gains}

// Subject is the kind of thing that changes.
type Subject string

// These are the subjects.
const (
	Identity         Subject = "identity"
	Paths            Subject = "paths"
	NestedContainers Subject = "nestedContainers"
)

// Change is one thing that changes for a workload.
type Change struct {
	Namespace string `json:"namespace"`
	// Workload is KIND/NAME.
	Workload string `json:"workload"`
	// Pods is 0 if the change affects only the workload's next pod.
	Pods    int                 `json:"pods"`
	Effect  Effect              `json:"effect"`
	Subject Subject             `json:"subject"`
	Cloud   providers.CloudName `json:"cloud"`
	Before  Side                `json:"before"`
	After   Side                `json:"after"`
	// HasTokenFile is set if the pods exchange their own token, and so may not notice.
	HasTokenFile bool `json:"hasTokenFile,omitempty"`
}

// Side is what a workload has under one of the policies.
type Side struct {
	// Has lists its identities. For a change of paths, it lists the paths that it has only under this
	// policy.
	Has []string `json:"has"`
	// Details lists what differs about identities that stay the same.
	Details []string `json:"terms,omitempty"`
	// Rule is the first rule that matches. Source says where the identity comes from.
	Rule    string             `json:"rule,omitempty"`
	Source  string             `json:"source,omitempty"`
	Refusal *providers.Refusal `json:"refusal,omitempty"`
}

// Print writes Markdown that also reads well on a terminal.
func (r *Report) Print(w io.Writer) {
	compared := fmt.Sprintf("%s (%s)", report.Count(r.Workloads, "workload"), report.Count(r.Pods, "pod"))
	if r.Changed == 0 {
		fmt.Fprintf(w, "No change for any of %s.\n", compared)
	} else {
		fmt.Fprintf(w, "**%d of %s would change.**\n\n", r.Changed, compared)
		r.printTable(w)
	}
	for _, note := range r.Notes {
		fmt.Fprintf(w, "\n%s\n", note)
	}
}

func (r *Report) printTable(w io.Writer) {
	rows := [][]string{{"Change", "Workload", "Pods", "Before", "After"}, {"---", "---", "---", "---", "---"}}
	var widths [5]int
	for _, c := range r.Changes {
		row, width := []string{c.title(), code(c.Namespace + "/" + c.Workload), strconv.Itoa(c.Pods), c.Before.String(), c.After.String()}, 0
		for i, cell := range row {
			widths[i] = max(widths[i], len(cell), len(rows[0][i]))
			width += widths[i] + len(" | ")
		}
		if (len(rows)+1)*(width+len("|\n")) > maxTable {
			break
		}
		rows = append(rows, row)
	}
	columns := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	for _, row := range rows {
		fmt.Fprintf(columns, "| %s\t|\n", strings.Join(row, "\t| "))
	}
	_ = columns.Flush() // reports are laid out in memory
	if left := len(r.Changes) - (len(rows) - 2); left > 0 {
		fmt.Fprintf(w, "\nNot shown: %d more. Losses come first, and `-o json` lists every change.\n", left)
	}
}

func (c *Change) title() string {
	switch {
	case c.Subject == Paths:
		return fmt.Sprint(c.Effect, " paths")
	case c.Subject == NestedContainers:
		return fmt.Sprint(c.Effect, " nested containers")
	case c.HasTokenFile:
		return fmt.Sprint(c.Effect, " ", c.Cloud, " identity (has its own token)")
	}
	return fmt.Sprint(c.Effect, " ", c.Cloud, " identity")
}

// String formats the side as a cell of the table.
func (s Side) String() string {
	text := "none"
	if len(s.Has) > 0 {
		text = code(strings.Join(s.Has, ", "))
	} else if s.Refusal != nil && s.Refusal.Reason != providers.ReasonNoIdentity {
		text += " (" + string(s.Refusal.Reason) + ")"
	}
	if len(s.Details) > 0 {
		text += " with " + code(strings.Join(s.Details, ", "))
	}
	// A source that only names the rule is left out.
	if s.Source != "" && !strings.HasSuffix(s.Source, strconv.Quote(s.Rule)) {
		text += " from " + code(s.Source)
	}
	if s.Rule == "" {
		return text + ", no rule"
	}
	return text + ", rule " + code(s.Rule)
}

// code formats text as Markdown code, so that it cannot become a link or a mention, or end its cell.
func code(text string) string {
	return "`" + strings.NewReplacer("`", `\x60`, "|", `\x7c`).Replace(report.EscapeLine(report.Truncate(text, maxCell))) + "`"
}
