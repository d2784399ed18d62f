package report

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
)

// Print writes the status as text.
func (s *Status) Print(w io.Writer) {
	p := NewPage(w, time.Now())
	defer p.Flush()
	state := "ready"
	if !s.Ready {
		state = "NOT READY: waiting for " + strings.Join(s.Waiting, ", ")
	}
	p.Row("Proxy", fmt.Sprintf("%s; version %s, started %s", state, s.Version, p.When(s.Started)))
	if s.Node != nil {
		p.Row("Node", fmt.Sprintf("%s, %s, account %s", s.Node.Cloud, s.Node.Region, s.Node.Account))
	}

	if s.Policy.Hash == "" {
		p.Row("Policy", s.Policy.Source+": not loaded")
	} else {
		p.Row("Policy", fmt.Sprintf("%s: %s, hash %s, loaded %s", s.Policy.Source, Count(s.Policy.Rules, "rule"), s.Policy.Hash, p.When(s.Policy.Loaded)))
	}
	for line := range strings.Lines(s.Policy.Rejected) {
		p.Row("", "REJECTED: "+strings.TrimSpace(line))
	}
	for line := range strings.Lines(s.Policy.Broken) {
		p.Row("", "BROKEN INCLUDE: "+strings.TrimSpace(line))
	}

	p.Row("Callers", s.Callers.Mode)
	p.RowIf("", "CNI CACHE UNREADABLE: ", s.Callers.CacheFault)
	p.RowIf("", "API SERVER NOT WATCHED since "+p.When(s.Callers.FaultSince)+": ", s.Callers.Fault)

	if n := s.PodNetwork; n != nil {
		p.Row("Namespaces", strconv.Itoa(n.Entered)+" entered")
		p.RowIf("", "BROKEN: ", n.Fault)
		for _, pod := range n.Unserved {
			p.Row("", fmt.Sprintf("NOT SERVED: %s: %s", pod.Pod, pod.Reason))
		}
	}

	switch {
	case s.Intercept.Intact:
		p.Row("Interception", "rules in place")
	case s.Intercept.Fault != "":
		p.Row("Interception", "BROKEN: "+s.Intercept.Fault)
	default:
		p.Row("Interception", "off")
	}
	if guard := s.Intercept.Uplink; guard != nil {
		p.Row("", guard.String())
	}
	for _, part := range s.Intercept.MissingParts {
		p.Row("", fmt.Sprintf("missing guard %s: %s", part.Name, part.Reason))
	}

	p.Heading("UPSTREAM", "STATE", "CALLS", "FAILURES", "LAST FAILURE")
	for _, u := range s.Upstreams {
		health, failure := "FAILING", "-"
		if u.Healthy {
			health = "healthy"
		}
		if u.LastError != "" {
			failure = p.When(u.LastFailure) + ": " + u.LastError
		}
		p.Row(string(u.Service), health, strconv.Itoa(u.Calls), strconv.Itoa(u.Failures), failure)
	}

	p.Heading("CALLER", "RULE", "IDENTITY", "CREDENTIALS")
	for _, pod := range s.Pods {
		p.Row(pod.String(), cmp.Or(pod.Rule, "-"), identityOf(pod), credentialsOf(pod))
	}

	p.Heading("SETTING", "FROM", "VALUE")
	for _, setting := range s.Settings {
		p.Row(setting.Name, setting.Source, cmp.Or(setting.Value, "-"))
	}
}

func identityOf(pod PodStatus) string {
	identities, refusal := pod.Identities(), pod.MainCloud().Refusal
	switch {
	case pod.HostNetwork:
		return "the node's (hostNetwork)"
	case len(identities) > 0:
		return strings.Join(identities, ", ")
	case refusal != nil:
		return "none (" + string(refusal.Reason) + ")"
	}
	return "none"
}

func credentialsOf(pod PodStatus) string {
	cached, failing := 0, 0
	for _, credential := range pod.Credentials {
		if credential.Cached {
			cached++
		}
		if credential.Failure != nil {
			failing++
		}
	}
	switch {
	case failing > 0:
		return fmt.Sprintf("%d cached, %d FAILING: see explain", cached, failing)
	case cached > 0:
		return fmt.Sprintf("%d cached", cached)
	}
	return "-"
}
