package reports

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// Finding is one of doctor's checks.
type Finding struct {
	Check, Result, Summary string
	Evidence, Fix          []string
}

// Diagnosis is doctor's report.
type Diagnosis struct {
	Checks []Finding
	// Failed is whether doctor exited with an error.
	Failed bool

	t lab.T
}

// Doctor runs doctor as the chart's container would: with no capability but
// NET_ADMIN and SYS_ADMIN, and no other program. An argument of the form NAME=value
// that does not start with a dash is a variable.
func Doctor(t lab.T, l *lab.Lab, args ...string) Diagnosis {
	t.Helper()
	isVariable := func(arg string) bool { return !strings.HasPrefix(arg, "-") && strings.Contains(arg, "=") }
	cmd := l.CLI(slices.Concat([]string{"doctor", "-o", "json"}, l.ProxyFlags, slices.DeleteFunc(slices.Clone(args), isVariable))...)
	cmd.Env = slices.Concat(cmd.Env, l.ProxyEnv, []string{"PATH=/nowhere"},
		slices.DeleteFunc(slices.Clone(args), func(arg string) bool { return !isVariable(arg) }))
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := lab.WithCapabilities(cmd.Run, unix.CAP_NET_ADMIN, unix.CAP_SYS_ADMIN)
	d := Diagnosis{Failed: err != nil, t: t}
	if jsonErr := json.Unmarshal(stdout.Bytes(), &d); jsonErr != nil {
		t.Fatalf("doctor: %v, %v\n%s%s", err, jsonErr, &stdout, &stderr)
	}
	if d.Failed != slices.ContainsFunc(d.Checks, func(f Finding) bool { return f.Result == "failure" }) {
		t.Fatalf("doctor's exit (%v) disagrees with its report:\n%s", err, &stdout)
	}
	return d
}

// Is says how a check departs from the result, or which of the parts it does not mention.
func (d Diagnosis) Is(check, result string, parts ...string) error {
	f := d.Finding(check)
	text := strings.Join(slices.Concat([]string{f.Summary}, f.Evidence, f.Fix), "\n")
	if f.Result != result || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) }) {
		return fmt.Errorf("%s: want %s with %q, got %s: %s", check, result, parts, f.Result, text)
	}
	return nil
}

// Expect fails the test unless [Diagnosis.Is] holds.
func (d Diagnosis) Expect(check, result string, parts ...string) Diagnosis {
	d.t.Helper()
	if err := d.Is(check, result, parts...); err != nil {
		d.t.Fatalf("%v", err)
	}
	return d
}

// Finding returns a check's finding, which is zero if there is no such check.
func (d Diagnosis) Finding(check string) Finding {
	for _, f := range d.Checks {
		if f.Check == check {
			return f
		}
	}
	return Finding{}
}

// Rules is the report of "intercept show".
type Rules struct {
	Installed bool
	Faults    []string
	Rules     []struct {
		Meaning string
		Packets int
	}
}

// Show runs "intercept show", which may find fault.
func Show(t lab.T, l *lab.Lab) (r Rules) {
	t.Helper()
	out, err := l.CLI("intercept", "show", "-o", "json").Output()
	if jsonErr := json.Unmarshal(out, &r); jsonErr != nil {
		t.Fatalf("intercept show: %v, %v\n%s", err, jsonErr, out)
	}
	return r
}

// Packets sums the counts of the rules whose meaning starts so.
func (r Rules) Packets(prefix string) (sum int) {
	for _, rule := range r.Rules {
		if strings.HasPrefix(rule.Meaning, prefix) {
			sum += rule.Packets
		}
	}
	return sum
}
