package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Status is the state of every proxy.
type Status struct {
	Coverage
	Spread
	Problems []Group `json:"problems"`
	// Pods counts those on the nodes that answered.
	Pods             int `json:"pods"`
	PodsWithIdentity int `json:"podsWithIdentity"`
	// Statuses holds each node's own report, by its name.
	Statuses map[string]*report.Status `json:"statuses"`
}

// Spread says which nodes run which version and which policy, the commonest first.
type Spread struct {
	Versions []Group `json:"versions"`
	Policies []Group `json:"policyHashes"`
}

// Status asks every proxy for its status.
func (f *Fleet) Status(ctx context.Context) (*Status, error) {
	answers, coverage, err := f.statuses(ctx)
	if err != nil {
		return nil, err
	}
	status := &Status{Coverage: coverage, Spread: spreadOf(answers), Statuses: map[string]*report.Status{}}
	var problems folder[string]
	for _, a := range answers {
		status.Statuses[a.node.name()] = a.value
		status.Pods += len(a.value.Pods)
		for _, pod := range a.value.Pods {
			if len(pod.Identities()) > 0 && !pod.HostNetwork {
				status.PodsWithIdentity++
			}
		}
		eachProblem(a.value, func(label, cause string) {
			if cause != "" {
				problems.add(label+likeness(a.node, cause), a.node.name(), label+": "+oneLine(cause))
			}
		})
	}
	status.Problems = groups(&problems)
	return status, nil
}

func (f *Fleet) statuses(ctx context.Context) ([]answer[report.Status], Coverage, error) {
	return survey(ctx, f, func(n *node) (*report.Status, error) { return run[report.Status](ctx, f, n, "status") })
}

// DescribeNode returns what one node's proxy has discovered of it.
func DescribeNode(ctx context.Context, cfg Config, name string) (*providers.Node, error) {
	cfg.Names = []string{name}
	f, err := Open(ctx, cfg)
	if err != nil {
		return nil, err
	}
	answers, _, err := f.statuses(ctx)
	if err != nil || len(answers) == 0 || answers[0].value.Node == nil {
		return nil, errors.Join(fmt.Errorf("the proxy on %s has not described its node", name), err)
	}
	return answers[0].value.Node, nil
}

func spreadOf(answers []answer[report.Status]) Spread {
	var versions, policies folder[string]
	for _, a := range answers {
		versions.add(a.value.Version, a.node.name(), a.value.Version)
		policies.add(a.value.Policy.Hash, a.node.name(), cmp.Or(a.value.Policy.Hash, "not loaded"))
	}
	return Spread{groups(&versions), groups(&policies)}
}

// eachProblem calls add with all that can be wrong. What is not has no cause.
func eachProblem(s *report.Status, add func(label, cause string)) {
	if !s.Ready {
		add("not ready", "waiting for "+strings.Join(s.Waiting, ", "))
	}
	add("policy rejected", s.Policy.Rejected)
	add("CNI cache unreadable", s.Callers.CacheFault)
	if s.PodNetwork != nil {
		add("no pod can be served", s.PodNetwork.Fault)
	}
	add("API server not watched", s.Callers.Fault)
	add("fence broken", s.Intercept.Fault)
	for _, guard := range s.Intercept.MissingGuards {
		add("missing guard "+guard.Name, guard.Reason)
	}
	for _, upstream := range s.Upstreams {
		if !upstream.Healthy {
			add(string(upstream.Service)+" failing", upstream.LastError)
		}
	}
	for _, pod := range s.Pods {
		for _, credential := range pod.Credentials {
			if credential.Failure != nil {
				add("no fresh credential for "+credential.Identity, string(credential.Failure.Reason)+"; see explain")
			}
		}
	}
}

// Print writes the summary, or the whole report of a single node.
func (s *Status) Print(w io.Writer) {
	p := report.NewPage(w, time.Now())
	s.printCoverage(p)
	s.printSpread(p)
	p.Row("Pods", fmt.Sprintf("%d, of which %d have an identity", s.Pods, s.PodsWithIdentity))
	p.Section("NOT SERVED", s.unservedLines())
	p.Section("PROBLEMS", groupLines(s.Problems))
	p.Flush()
	if s.Nodes == 1 {
		for _, only := range s.Statuses {
			fmt.Fprintln(w)
			only.Print(w)
		}
	}
}

// unservedLines names the first few pods whose requests reach no proxy.
func (s *Status) unservedLines() (lines []string) {
	const shown = 10
	for _, node := range slices.Sorted(maps.Keys(s.Statuses)) {
		if network := s.Statuses[node].PodNetwork; network != nil {
			for _, pod := range network.Unserved {
				lines = append(lines, oneLine(fmt.Sprintf("%s on %s: %s", pod.Pod, node, pod.Reason)))
			}
		}
	}
	if len(lines) > shown {
		return append(lines[:shown], fmt.Sprintf("and %d more; -o json lists them all", len(lines)-shown))
	}
	return lines
}

func (s *Spread) printSpread(p *report.Page) {
	section := func(same, differing string, groups []Group) {
		if len(groups) == 1 {
			p.Row(same, groups[0].Text)
		} else {
			p.Section(differing, groupLines(groups))
		}
	}
	section("Version", "VERSIONS DIFFER", s.Versions)
	section("Policy", "POLICIES DIFFER", s.Policies)
}
