package migrate

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Report is the plan for one cluster.
type Report struct {
	Tool       string      `json:"tool"`
	Components []Component `json:"components"`
	Values     Values      `json:"values"`
	// Annotations go on namespaces before the chart is installed.
	Annotations []Annotation `json:"namespaceAnnotations"`
	// Pods counts those that were compared.
	Pods            int             `json:"pods"`
	Differences     []Difference    `json:"differences"`
	NetworkPolicies []NetworkPolicy `json:"networkPolicies"`
	DefaultDeny     []DefaultDeny   `json:"defaultDeny"`
	// PrivilegedPods are those for which nestedContainers was set.
	PrivilegedPods []string `json:"privilegedPods"`
	// SecretProviderClasses is nil unless there are some, or the old tool is aad-pod-identity.
	SecretProviderClasses []SecretProviderClass `json:"secretProviderClasses,omitzero"`
	// Notes are what changes for every pod, and what is left to do by hand.
	Notes []string `json:"notes"`
}

// Component is a part of the old tool that was found.
type Component struct {
	Name  string `json:"name"`
	Place string `json:"place"`
	Image string `json:"image"`
	Flags []Flag `json:"flags"`
}

// Flag says what became of one of the old tool's flags.
type Flag struct {
	Name string `json:"name"`
	Fate string `json:"fate"`
}

// Values are for the Helm chart.
type Values struct {
	Provider             providers.CloudName        `json:"provider" yaml:"provider"`
	Annotations          []string                   `json:"annotations" yaml:"annotations,flow"`
	TokenlessCredentials bool                       `json:"tokenlessCredentials" yaml:"tokenlessCredentials"`
	AWS                  AWSValues                  `json:"aws,omitzero" yaml:"aws,omitempty"`
	Policy               policy.Document            `json:"policy" yaml:"policy"`
	PolicyFiles          map[string]policy.Document `json:"policyFiles,omitempty" yaml:"policyFiles,omitempty"`
}

// AWSValues are the chart's values under aws.
type AWSValues struct {
	BaseRoleARN      string `json:"baseRoleArn,omitempty" yaml:"baseRoleArn,omitempty"`
	IntermediateRole string `json:"intermediateRole,omitempty" yaml:"intermediateRole,omitempty"`
}

// Annotation is a namespace's consent to the roles that its pods use.
type Annotation struct {
	Namespace string `json:"namespace"`
	Key       string `json:"key"`
	Value     string `json:"value"`
	// Command sets it, from a POSIX shell.
	Command string `json:"command"`
}

// Difference is a pod that the plan does not keep as it is.
type Difference struct {
	// Pod is NAMESPACE/POD, or NAMESPACE/KIND/NAME for a workload's next pod.
	Pod     string   `json:"pod"`
	Today   string   `json:"today"`
	After   string   `json:"after"`
	Reasons []string `json:"reasons"`
}

func newAnnotation(namespace, key, value string) Annotation {
	quoted := "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
	return Annotation{namespace, key, value, fmt.Sprintf("kubectl annotate --overwrite namespace %s %s=%s", namespace, key, quoted)}
}

// isPlainASCII reports whether a value can be shown in a command as it is.
func isPlainASCII(value string) bool {
	return !strings.ContainsFunc(value, func(c rune) bool { return c < ' ' || c > '~' })
}

func (p *planner) report(from string, rules *policy.Policy) *Report {
	t := p.tool
	report := &Report{
		Tool: from, Components: []Component{}, Values: t.values, Annotations: []Annotation{},
		Pods: len(p.served) + len(p.blocked), Differences: p.differences(rules),
		SecretProviderClasses: p.secretProviderClasses,
	}
	report.Values.Provider, report.Values.Annotations = t.env.Cloud, []string{}
	if t.env.Sources != 0 {
		report.Values.Annotations = t.env.Sources.Names()
	}
	for _, namespace := range slices.Sorted(maps.Keys(p.annotations)) {
		report.Annotations = append(report.Annotations, p.annotations[namespace])
	}
	for _, c := range t.components {
		if c.place == "" {
			t.note("%s was not found, so its default flags were assumed.", c.name)
			continue
		}
		report.Components = append(report.Components, c.describe())
		if c.unlike != "" {
			t.note("%s also runs as %s, with other flags or in another namespace. Only %s was followed: check that it is the right one.", c.name, c.unlike, c.place)
		}
	}
	if t.values.TokenlessCredentials {
		t.note("tokenlessCredentials keeps old clients working, as today. Turn it off when none is left: it guards against request forgery.")
	}
	if len(t.allowPaths) > 0 {
		t.note("allowPaths keeps open what every pod can read today. Remove what the audit log shows that nobody reads.")
	}
	if host := len(p.Pods) - report.Pods; host > 0 {
		t.note("Pods on the host network (%d) keep the node's identity, whatever they are annotated with.", host)
	}
	report.Notes = t.notes
	return report
}

// Text is a values file for the chart, with the rest of the report as comments.
func (r *Report) Text() ([]byte, error) {
	var out bytes.Buffer
	say := func(format string, args ...any) {
		out.WriteString(strings.TrimRight("# "+report.EscapeLine(fmt.Sprintf(format, args...)), " ") + "\n")
	}
	heading := func(count int, title string) {
		say("")
		if count == 0 {
			title += " none"
		}
		say("%s", title)
	}

	if r.Tool == None {
		say("Chart values for a cluster with no old tool. Nothing in the cluster was changed.")
	} else {
		say("Chart values that take over from %s. Nothing in the cluster was changed.", r.Tool)
	}
	for _, c := range r.Components {
		say("")
		say("Found %s: %s (%s)", c.Name, c.Place, c.Image)
		byFate := map[string][]string{}
		for _, flag := range c.Flags {
			byFate[flag.Fate] = append(byFate[flag.Fate], "--"+flag.Name)
		}
		for _, fate := range slices.Sorted(maps.Keys(byFate)) {
			say("  %s: %s", strings.Join(byFate[fate], " "), fate)
		}
	}
	heading(len(r.Annotations), "Commands to run before installing:")
	for _, annotation := range r.Annotations {
		say("  %s", annotation.Command)
	}
	heading(len(r.Differences), fmt.Sprintf("Pods that would still differ, of %d:", r.Pods))
	for _, d := range r.Differences {
		say("  %s: today %s; then %s", d.Pod, report.Truncate(d.Today, 300), d.After)
		for _, reason := range d.Reasons {
			say("    %s", reason)
		}
	}
	heading(len(r.NetworkPolicies), "Network policies that name the metadata address, and will no longer see pods' requests:")
	for _, n := range r.NetworkPolicies {
		say("  %s %s: %s", n.Kind, n.Name, strings.Join(n.Ranges, ", "))
		if n.Kind != kubernetesKind {
			say("    NOT CARRIED OVER: if it blocks that address, write a deny rule for its pods")
		}
	}
	heading(len(r.DefaultDeny), "Namespaces that deny egress by default, whose pods will be served unless you add a deny rule:")
	for _, d := range r.DefaultDeny {
		say("  %s, by %s", d.Namespace, strings.Join(d.NetworkPolicies, ", "))
		for _, pod := range d.Pods {
			say("    %s will get its identity", pod)
		}
	}
	heading(len(r.PrivilegedPods), "Privileged pods that get nestedContainers, in case they run containers of their own:")
	for _, pod := range r.PrivilegedPods {
		say("  %s", pod)
	}
	if r.SecretProviderClasses != nil {
		heading(len(r.SecretProviderClasses), "SecretProviderClasses that use an identity attached to the nodes (see docs/aks.md):")
	}
	for _, class := range r.SecretProviderClasses {
		say("  %s: %s, with %s", class.Name, class.Parameter, report.Truncate(class.Identity, 300))
	}
	heading(len(r.Notes), "Notes:")
	for _, note := range r.Notes {
		say("  - %s", note)
	}

	out.WriteString("\n")
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(r.Values), encoder.Close()); err != nil {
		return nil, err
	}
	return out.Bytes(), nil
}
