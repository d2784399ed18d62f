package migrate

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// The values of Options.From.
const (
	Auto           = "auto"
	Kube2iam       = "kube2iam"
	Kiam           = "kiam"
	AADPodIdentity = "aad-pod-identity"
	None           = "none"
)

// Options are what the cluster may not show.
type Options struct {
	// From names the old tool. With Auto, the cluster may run at most one.
	From string
	// BaseRoleARN stands for a base ARN that the old tool discovers on the node.
	BaseRoleARN string
	// ProxyNamespace and DaemonSet choose among several installations of imds-proxy.
	ProxyNamespace, DaemonSet string
	// Progress hears what is being read.
	Progress func(text string)
}

// oldTool is what one of the old tools does in this cluster.
type oldTool struct {
	// components starts with the one that runs on every node.
	components []*component
	env        policy.Env
	values     Values
	// today is the identity that the tool gives a pod.
	today func(*pod) access
	// consent returns the namespace annotation that also allows these roles, if
	// there is one that the old tool can safely be left to read.
	consent func(namespace string, roles []access) (key, value string, ok bool)
	// exceptions are the first rules, and fallback is the identity of the last.
	exceptions []policy.Rule
	fallback   access
	// allowPaths are the sensitive paths that the tool lets every pod read.
	allowPaths []string
	notes      []string
}

func (t *oldTool) note(format string, args ...any) {
	t.notes = append(t.notes, fmt.Sprintf(format, args...))
}

// Plan reads the cluster, and changes nothing.
func Plan(ctx context.Context, client *kube.Client, options Options) (*Report, error) {
	var err error
	if options.BaseRoleARN, err = inventory.BaseARN(options.BaseRoleARN); err != nil {
		return nil, err
	}
	r := &inventory.Reader{Client: client, Progress: options.Progress}
	c := &cluster{Cluster: inventory.Read(ctx, r)}
	if r.Err != nil {
		return nil, r.Err
	}
	from, err := c.chooseTool(options.From)
	if err != nil {
		return nil, err
	}
	c.readNetworkPolicies(ctx, r)
	switch from {
	case None:
		return c.planWithoutTool(ctx, r, options)
	case AADPodIdentity:
		c.readAzure(ctx, r)
	}
	if r.Err != nil {
		return nil, r.Err
	}
	c.unread = r.Unread
	if slices.ContainsFunc(c.DaemonSets, func(p *pod) bool { return p.Proxy().Name != "" }) {
		c.note("imds-proxy is installed too, and these values ignore its policy. To start from that policy, give --from none.")
	}

	var tool *oldTool
	switch from {
	case Kube2iam:
		tool = readKube2iam(c, options)
	case Kiam:
		tool = readKiam(c, options)
	default:
		tool = readAADPodIdentity(c)
	}
	return (&planner{cluster: c, tool: tool}).plan(from)
}

func (c *cluster) chooseTool(named string) (string, error) {
	if named != Auto {
		return named, nil
	}
	var found []string
	for name, agent := range map[string]program{Kube2iam: kube2iamProgram, Kiam: kiamAgent, AADPodIdentity: nmiProgram} {
		if c.find(agent, "").place != "" {
			found = append(found, name)
		}
	}
	slices.Sort(found)
	switch len(found) {
	case 0:
		return None, nil
	case 1:
		return found[0], nil
	}
	return "", fmt.Errorf("found %s; choose one with --from", strings.Join(found, " and "))
}

// planner closes the gap between the old tool and imds-proxy, which it asks
// through the code that serves requests: first with namespace annotations, then
// with rules.
type planner struct {
	*cluster
	tool *oldTool
	// served are the pods whose requests reach a proxy, with what they get today.
	served map[*pod]access
	// blocked are left out of served, so that they get no consent and no rule but deny.
	blocked map[*pod]*egressPolicy
	// annotations is what the plan adds, by namespace.
	annotations map[string]Annotation
	rules       []policy.Rule
}

func (p *planner) plan(from string) (*Report, error) {
	// The old tool's agent will start no more pods.
	p.Pods = slices.DeleteFunc(p.Pods, func(pod *pod) bool { return pod.StandIn && pod.Name() == p.tool.components[0].place })
	p.served, p.blocked = map[*pod]access{}, map[*pod]*egressPolicy{}
	for _, pod := range p.Pods {
		switch by := blocker(p.named, pod); {
		case pod.Spec.HostNetwork:
		case by != nil:
			p.blocked[pod] = by
		default:
			p.served[pod] = p.tool.today(pod)
		}
	}
	unaided, err := p.policy()
	if err != nil {
		return nil, err
	}
	p.addConsent(unaided)
	p.addRules(unaided)
	final, err := p.policy()
	if err != nil {
		return nil, err
	}
	report := p.report(from, final)
	return report, p.finish(report, final, func(pod *pod) bool { return len(p.decide(final, pod).Identities) > 0 })
}

// policy is the plan's rules so far, as serve would load them.
func (p *planner) policy() (*policy.Policy, error) {
	last := p.tool.fallback.rule(p.tool.env.Cloud)
	last.Name, last.Match.Namespaces, last.Fallback = "everyone-else", []string{"*"}, !p.tool.fallback.none()
	rules := slices.Concat(p.tool.exceptions, p.rules)
	if last.Fallback || len(p.tool.allowPaths) > 0 {
		rules = append(rules, last)
	}
	var d draft
	for i, rule := range rules {
		rule.AllowPaths = p.tool.allowPaths
		d.insert(i, rule)
	}
	loaded, err := d.load()
	if err != nil {
		return nil, fmt.Errorf("the old tool's settings make no valid policy:\n%w", err)
	}
	return loaded, nil
}

// decide is what a pod would get once the plan's annotations are in place.
func (p *planner) decide(rules *policy.Policy, pod *pod) policy.Decision {
	caller := p.Caller(pod)
	if added, found := p.annotations[pod.Namespace()]; found {
		annotations := map[string]string{}
		maps.Copy(annotations, caller.Pod.NamespaceAnnotations)
		annotations[added.Key] = added.Value
		caller.Pod.NamespaceAnnotations = annotations
	}
	return rules.Decide(caller, p.tool.env)
}

// addConsent annotates the namespaces in which consent is all that a pod lacks.
func (p *planner) addConsent(rules *policy.Policy) {
	if p.tool.consent == nil {
		return
	}
	// A pod that gets its role from a namespace that allows any lacks nothing else.
	anyRole := Annotation{Key: policy.AnnotationAllowedRoles, Value: `["arn:*"]`}
	if p.tool.env.Sources.Has(policy.Kiam) {
		anyRole = Annotation{Key: policy.AnnotationPermitted, Value: ".*"}
	}
	lacking := map[string][]access{}
	for pod, today := range p.served {
		p.annotations = nil
		if today.arn == "" || p.decide(rules, pod).Grant.AWS != nil {
			continue
		}
		p.annotations = map[string]Annotation{pod.Namespace(): anyRole}
		if accessOf(p.decide(rules, pod).Grant).same(today) {
			lacking[pod.Namespace()] = append(lacking[pod.Namespace()], today)
		}
	}
	p.annotations = map[string]Annotation{}
	for namespace, roles := range lacking {
		slices.SortFunc(roles, func(a, b access) int { return strings.Compare(a.role, b.role) })
		roles = slices.CompactFunc(roles, func(a, b access) bool { return a.role == b.role })
		if key, value, ok := p.tool.consent(namespace, roles); ok && isPlainASCII(value) {
			p.annotations[namespace] = newAnnotation(namespace, key, value)
		}
	}
}
