package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Diagnosis is what doctor found on every node.
type Diagnosis struct {
	Coverage
	Spread
	// Checks has the worst first.
	Checks []Finding `json:"checks"`
}

// Finding is one that several nodes share. Its words are the first node's.
type Finding struct {
	report.Finding
	Nodes []string `json:"nodes"`
}

var worstFirst = []report.Result{report.Failure, report.Warning, report.NotChecked, report.OK}

// Doctor runs the checks on every node.
func (f *Fleet) Doctor(ctx context.Context) (*Diagnosis, error) {
	type examination struct {
		diagnosis *report.Diagnosis
		status    *report.Status
	}
	answers, coverage, err := survey(ctx, f, func(n *node) (*examination, error) {
		diagnosis, err := run[report.Diagnosis](ctx, f, n, "doctor")
		if err != nil {
			return nil, err
		}
		status, _ := run[report.Status](ctx, f, n, "status") // a proxy that gives none has failed a check
		return &examination{diagnosis, status}, nil
	})
	if err != nil {
		return nil, err
	}
	var findings folder[report.Finding]
	var statuses []answer[report.Status]
	for _, a := range answers {
		if a.value.status != nil {
			statuses = append(statuses, answer[report.Status]{a.node, a.value.status})
		}
		for _, finding := range a.value.diagnosis.Checks {
			key := finding.Check + " " + string(finding.Result)
			if finding.Result != report.OK {
				key += likeness(a.node, finding.Summary)
			}
			findings.add(key, a.node.name(), finding)
		}
	}
	d := &Diagnosis{Coverage: coverage, Spread: spreadOf(statuses), Checks: []Finding{}}
	for _, fold := range findings.folds {
		d.Checks = append(d.Checks, Finding{fold.first, fold.nodes})
	}
	slices.SortStableFunc(d.Checks, func(a, b Finding) int {
		return cmp.Compare(slices.Index(worstFirst, a.Result), slices.Index(worstFirst, b.Result))
	})
	return d, nil
}

// Err is not nil if a check failed, or a proxy's answer is missing.
func (d *Diagnosis) Err() (err error) {
	var failed []string
	for _, finding := range d.Checks {
		if finding.Result == report.Failure && !slices.Contains(failed, finding.Check) {
			failed = append(failed, finding.Check)
		}
	}
	if len(failed) > 0 {
		err = fmt.Errorf("failed: %s", oneLine(strings.Join(failed, ", ")))
	}
	return errors.Join(err, d.Coverage.Err())
}

// Print writes each finding once, and only names the checks that passed everywhere.
func (d *Diagnosis) Print(w io.Writer) {
	p := report.NewPage(w, time.Now())
	d.printCoverage(p)
	d.printSpread(p)
	var passed []string
	for _, finding := range d.Checks {
		if finding.Result == report.OK && len(finding.Nodes) == d.Answered {
			passed = append(passed, finding.Check)
		}
	}
	p.RowIf("Passed", "", strings.Join(passed, ", "))
	p.Flush()
	for _, finding := range d.Checks {
		if finding.Result == report.OK {
			continue
		}
		where := "on " + nodeList(finding.Nodes)
		if len(finding.Nodes) > 1 {
			where += "; the details are the first one's"
		}
		shown := finding.Finding
		shown.Evidence = append([]string{where}, shown.Evidence...)
		fmt.Fprintln(w)
		shown.Print(w)
	}
}
