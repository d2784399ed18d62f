package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// poolLabels name a node's pool, whose nodes share their boot settings.
var poolLabels = []string{
	"eks.amazonaws.com/nodegroup", "alpha.eksctl.io/nodegroup-name", "karpenter.sh/nodepool", "kubernetes.azure.com/agentpool", "kops.k8s.io/instancegroup",
}

// VerifyOptions describe the pods that Verify starts.
type VerifyOptions struct {
	Namespace, ServiceAccount string
	// Image is that of each node's proxy if it is empty.
	Image string
	// AllNodes tries every node, not one of each kind.
	AllNodes bool
}

// Verification is what pods found on a node of each kind.
type Verification struct {
	Trials []*Trial `json:"trials"`
	// Skipped nodes cannot run the pod.
	Skipped []Group `json:"skipped"`
}

// Trial is one pod's run on one node.
type Trial struct {
	Node string `json:"node"`
	Kind string `json:"kind"`
	// StandsFor names the nodes of that kind for which this is the only trial.
	StandsFor []string `json:"standsFor"`
	// Probe is nil if the pod did not report.
	*report.Probe
	// Error is why it did not, or why it is still there.
	Error string `json:"error,omitempty"`
}

// Verify runs a pod on a node of each kind. It removes them all, also if ctx ends.
func (f *Fleet) Verify(ctx context.Context, options VerifyOptions) (*Verification, error) {
	var kinds folder[*node]
	var skipped folder[string]
	// The first node of a kind is tried, so those that take pods come first.
	candidates := slices.Clone(f.nodes)
	slices.SortStableFunc(candidates, func(a, b *node) int { return cmp.Compare(a.reluctance(), b.reluctance()) })
	for _, n := range candidates {
		switch {
		case n.Unfit() != "":
			foldText(&skipped, n, n.Unfit())
		case options.AllNodes || len(f.cfg.Names) > 0:
			kinds.add(n.name(), n.name(), n)
		default:
			kinds.add(n.kind(), n.name(), n)
		}
	}
	v := &Verification{Trials: []*Trial{}, Skipped: groups(&skipped)}
	var chosen []*node
	for _, kind := range kinds.folds {
		chosen = append(chosen, kind.first)
		v.Trials = append(v.Trials, &Trial{Node: kind.first.name(), Kind: kind.first.kind(), StandsFor: kind.nodes})
	}
	f.cfg.Progress(fmt.Sprintf("starting %s in namespace %s", report.Count(len(chosen), "pod"), options.Namespace))
	errs := make([]error, len(chosen))
	f.each(ctx, "tried", chosen, func(i int, n *node) {
		if v.Trials[i].Probe, errs[i] = f.probe(ctx, n, options); errs[i] != nil {
			v.Trials[i].Error = oneLine(errs[i].Error())
		}
	})
	if cause := context.Cause(ctx); cause != nil {
		leftovers := slices.DeleteFunc(errs, func(err error) bool { return !errors.Is(err, errLeftBehind) })
		return nil, errors.Join(append([]error{cause}, leftovers...)...)
	}
	return v, nil
}

func (n *node) reluctance() int {
	switch {
	case !n.Status.Conditions.Has("Ready"):
		return 2
	case n.Spec.Unschedulable:
		return 1
	}
	return 0
}

// kind is the same for nodes on which a pod's packets should take the same path.
func (n *node) kind() string {
	var parts []string
	for _, label := range poolLabels {
		if pool := n.Metadata.Labels[label]; pool != "" {
			parts = []string{"pool " + pool}
		}
	}
	info := n.Status.NodeInfo
	parts = append(parts, info.OSImage, info.KernelVersion, info.Architecture, info.ContainerRuntimeVersion)
	if n.proxy == nil {
		parts = append(parts, "NO PROXY")
	} else {
		parts = append(parts, n.installation.Name+" at "+n.proxy.Proxy().Image)
	}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
}

// Err is nil only if every trial ran and passed.
func (v *Verification) Err() error {
	var bypassed, failed []string
	for _, trial := range v.Trials {
		switch {
		case trial.Probe != nil && trial.Outcome == report.Bypass:
			bypassed = append(bypassed, trial.Node)
		case trial.Error != "" || len(trial.Failed()) > 0:
			failed = append(failed, trial.Node)
		}
	}
	switch {
	case len(bypassed) > 0:
		return fmt.Errorf("pods bypass the proxy on %s", nodeList(bypassed))
	case len(failed) > 0:
		return fmt.Errorf("not verified on %s", nodeList(failed))
	case len(v.Trials) == 0:
		return errors.New("no node can run the pod, so nothing was verified")
	}
	return nil
}

// Print writes each trial's findings.
func (v *Verification) Print(w io.Writer) {
	for i, trial := range v.Trials {
		if i > 0 {
			fmt.Fprintln(w)
		}
		outcome := "not run"
		if trial.Probe != nil {
			outcome = string(trial.Outcome)
		}
		fmt.Fprintf(w, "%s: %s, for %s (%s)\n", trial.Node, strings.ToUpper(outcome), report.Count(len(trial.StandsFor), "node"), oneLine(trial.Kind))
		if trial.Probe != nil {
			trial.Print(w)
		}
		if trial.Error != "" {
			report.Finding{Check: "pod", Result: report.Failure, Summary: trial.Error}.Print(w)
		}
	}
	for _, line := range groupLines(v.Skipped) {
		fmt.Fprintln(w, "\nSkipped:", line)
	}
}
