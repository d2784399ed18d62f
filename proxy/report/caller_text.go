package report

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// longList is the number of rules past which explain leaves out those for other namespaces.
const longList = 6

// Print writes the explanation as text: first what the caller gets, then why.
func (e *Explanation) Print(w io.Writer) {
	p := NewPage(w)
	defer p.Flush()
	if e.Known {
		e.printAnswer(p)
	}
	p.Row("Caller", callerLine(e))
	p.Section("Recognised", e.Recognised)
	if e.Reach != nil && e.Reach.Reached {
		p.Row("Tried", e.Reach.Detail)
	} else if e.Reach != nil {
		p.Row("Tried", "NOT SERVED: "+e.Reach.Detail)
	}
	if e.Known {
		p.Section("Rules", ruleLines(e.Rules))
	}
	p.Section("Refusals", refusalLines(e.Refusals))
}

// Print writes who the caller is, what it gets, and its refusals.
func (who *WhoAmI) Print(w io.Writer) {
	e := &Explanation{Known: true, PodStatus: who.PodStatus, Grant: who.Grant, Refusals: who.Refusals}
	p := NewPage(w)
	defer p.Flush()
	p.Row("Caller", callerLine(e))
	e.printAnswer(p)
	p.Section("Refusals", refusalLines(e.Refusals))
}

func (e *Explanation) printAnswer(p *Page) {
	p.Section("Identity", identityLines(e))
	p.Section("Overridden", e.Overridden)
	p.Section("Credentials", credentialLines(e))
	p.Section("Also allowed", allowanceLines(e.Grant))
}

func callerLine(e *Explanation) string {
	switch {
	case !e.Known:
		return e.Target + " is unknown: it gets a retryable 503, and never a default"
	case e.Pod == "":
		return e.String()
	}
	return fmt.Sprintf("pod %s, service account %s, UID %s", e, e.ServiceAccount, e.UID)
}

// ruleLines lists the rules that were tried.
func ruleLines(steps []RuleStep) (lines []string) {
	for _, step := range steps {
		if len(steps) <= longList || !strings.HasPrefix(step.Outcome, "namespace ") {
			lines = append(lines, step.Rule+": "+step.Outcome)
		}
	}
	if omitted := len(steps) - len(lines); omitted > 0 {
		lines = append(lines, fmt.Sprintf("(%d more did not match; -o json lists them)", omitted))
	}
	if !slices.ContainsFunc(steps, func(step RuleStep) bool { return step.Matched }) {
		lines = append(lines, "no rule matches")
	}
	return lines
}

func identityLines(e *Explanation) (lines []string) {
	for i, cloud := range e.Clouds {
		switch {
		case i == 0 && len(e.Clouds) > 1 && cloud.Source == "":
			// A caller that has an identity in a federated cloud often wants none in the home cloud.
		case len(cloud.Identities) == 0 && cloud.Refusal == nil:
			lines = append(lines, "none")
		case len(cloud.Identities) == 0:
			lines = append(lines, causeAndFix(fmt.Sprintf("none in %s: ", cloud.Cloud), cloud.Refusal)...)
		case i == 0:
			lines = append(lines, homeLines(cloud, e.Grant)...)
		default:
			lines = append(lines, fmt.Sprintf("%s in %s, federated, from %s", strings.Join(cloud.Identities, ", "), cloud.Cloud, cloud.Source))
		}
	}
	return lines
}

func homeLines(home CloudStatus, grant *providers.Grant) (lines []string) {
	if aws := grant.AWS; aws != nil {
		lines = append(lines, fmt.Sprintf("%s via %s", cmp.Or(aws.Role, "the node's role"), aws.Via))
		lines = appendIf(lines, "session ", aws.SessionName)
		lines = appendIf(lines, "narrowed by ", strings.Join(aws.PolicyARNs, ", "))
	}
	for _, azure := range grant.Azure {
		lines = append(lines, fmt.Sprintf("%s via %s", cmp.Or(azure.ClientID, azure.ObjectID, azure.ResourceID, "the node's identities"), azure.Via))
		lines = appendIf(lines, "only for ", strings.Join(azure.Resources, ", "))
	}
	if len(lines) == 0 {
		lines = append(lines, home.Identities...)
	}
	return appendIf(lines, "from ", home.Source)
}

func allowanceLines(grant *providers.Grant) (lines []string) {
	if grant == nil {
		return nil
	}
	if grant.Tokenless {
		lines = append(lines, "credentials without the session token or Metadata header")
	}
	for _, group := range grant.AllowGroups {
		lines = append(lines, "the paths of "+string(group))
	}
	return slices.Concat(lines, grant.AllowPaths, grant.RelayPaths)
}

func credentialLines(e *Explanation) (lines []string) {
	for _, c := range e.Credentials {
		name := c.Identity
		if c.Resource != "" {
			name += " for " + c.Resource
		}
		switch {
		case c.Cached && c.Renews.IsZero():
			lines = append(lines, fmt.Sprintf("%s: fetched %s, expires %s", name, when(c.Fetched), when(c.Expires)))
		case c.Cached:
			lines = append(lines, fmt.Sprintf("%s: fetched %s, renewal due %s, expires %s", name, when(c.Fetched), when(c.Renews), when(c.Expires)))
		case c.Failure != nil:
			lines = append(lines, name+": NONE")
		default:
			lines = append(lines, name+": not fetched yet")
		}
		if c.Failure != nil {
			lines = append(lines, causeAndFix("failed "+when(c.FailedAt)+": ", c.Failure)...)
		}
	}
	if len(lines) == 0 && len(e.Identities()) > 0 && !e.HostNetwork {
		return []string{"not fetched yet"}
	}
	return lines
}

func refusalLines(refusals []Refused) (lines []string) {
	for _, r := range refusals {
		lines = append(lines, fmt.Sprintf("%s, %s, last %s: %s", r.Reason, Count(r.Count, "time"), when(r.Last), cmp.Or(r.Request, "a connection")))
		lines = append(lines, causeAndFix("  ", &r.Refusal)...)
	}
	if len(lines) == 0 {
		return []string{"none"}
	}
	return lines
}

func causeAndFix(prefix string, refusal *providers.Refusal) []string {
	return appendIf([]string{prefix + refusal.Message}, "  fix: ", refusal.Fix)
}

func appendIf(lines []string, prefix, text string) []string {
	if text == "" {
		return lines
	}
	return append(lines, prefix+text)
}
