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
	p := NewPage(w)
	defer p.Flush()
	state := "ready"
	if !s.Ready {
		state = "NOT READY"
	}
	p.Row("Proxy", fmt.Sprintf("%s; version %s, started %s", state, s.Version, when(s.Started)))
	if s.Node != nil {
		p.Row("Node", fmt.Sprintf("%s, %s, account %s", s.Node.Cloud, s.Node.Region, s.Node.Account))
	}
	if s.Policy.Hash == "" {
		p.Row("Policy", s.Policy.Source+": not loaded")
	} else {
		p.Row("Policy", fmt.Sprintf("%s: %s, hash %s, loaded %s", s.Policy.Source, Count(s.Policy.Rules, "rule"), s.Policy.Hash, when(s.Policy.Loaded)))
	}
	p.Row("Callers", s.Callers.Mode)
	if network := s.PodNetwork; network != nil {
		p.Row("Namespaces", strconv.Itoa(network.Entered)+" entered")
		for _, pod := range network.Unserved {
			p.Row("", fmt.Sprintf("NOT SERVED: %s: %s", pod.Pod, pod.Reason))
		}
	}
	switch {
	case s.Intercept.Intact:
		p.Row("Interception", "rules in place")
	case s.Intercept.Fault != "":
		p.Row("Interception", "BROKEN")
	default:
		p.Row("Interception", "off")
	}
	if guard := s.Intercept.Uplink; guard != nil {
		p.Row("", guard.String())
	}
	p.Section("PROBLEMS", s.Problems())

	p.Heading("UPSTREAM", "STATE", "CALLS", "FAILURES", "LAST FAILURE")
	for _, u := range s.Upstreams {
		health, failure := "FAILING", "-"
		if u.Healthy {
			health = "healthy"
		}
		if u.LastError != "" {
			failure = when(u.LastFailure) + ": " + u.LastError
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

// Problems lists what is wrong with the proxy as a whole, one line for each problem.
func (s *Status) Problems() (problems []string) {
	add := func(label, causes string) {
		for cause := range strings.Lines(causes) {
			problems = append(problems, label+": "+strings.TrimSpace(cause))
		}
	}
	add("not ready, waiting for", strings.Join(s.Waiting, ", "))
	add("policy REJECTED", s.Policy.Rejected)
	add("included file broken", s.Policy.Broken)
	add("CNI cache unreadable", s.Callers.CacheFault)
	add("API server not watched since "+s.Callers.FaultSince.Format(time.RFC3339), s.Callers.Fault)
	if s.PodNetwork != nil {
		add("no pod can be served", s.PodNetwork.Fault)
	}
	add("fence broken", s.Intercept.Fault)
	for _, part := range s.Intercept.MissingParts {
		add("missing guard "+part.Name, part.Reason)
	}
	return problems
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
