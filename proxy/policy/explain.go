package policy

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Step is one rule that was tried.
type Step struct {
	Rule    string `json:"rule"`
	Outcome string `json:"outcome"`
	Matched bool   `json:"matched"`
}

// Explain is Decide, with each rule that was tried and why it did not match.
func (p *Policy) Explain(caller Caller, env Env) (decision Decision, steps []Step) {
	own, caps := p.firstMatch(caller, env.Cloud)
	for rule := range p.rulesFor(caller, func(*ruleList) traits { return traits{} }) {
		step := Step{Rule: rule.label(), Outcome: rule.Match.describe(caller), Matched: rule.Match.matches(caller)}
		switch {
		case step.Matched && rule.refusal != nil:
			step.Outcome = "matches, but has a problem, so its pods are refused"
		case step.Matched && rule.Include != "":
			step.Outcome, step.Matched = "it is included for this namespace, so its rules are tried and its mayClaim applies", false
		case rule == own && len(caps) > 0 && caps[len(caps)-1] != own.includedBy && !own.limitsClaims():
			var titles []string
			for _, by := range caps {
				titles = append(titles, by.title())
			}
			step.Outcome = "matches, and its pods' claims are limited by " + shortList(titles)
		}
		if steps = append(steps, step); rule == own {
			break
		}
	}
	return p.Decide(caller, env), steps
}

// describe says that the caller matches, or else names the first key that it fails.
func (m *Match) describe(caller Caller) string {
	switch pod := caller.Pod; {
	case m.matches(caller):
		return "matches"
	case pod == nil && m.needsPod():
		return "it is for pods, and the caller is an address"
	case pod == nil:
		return fmt.Sprintf("address %s is not in %s", caller.Addr, shortList(m.CIDRs))
	case len(m.CIDRs) > 0:
		return "it is for static callers, and the caller is a pod"
	case !admits(m.includeNamespaces, pod.Namespace):
		return fmt.Sprintf("namespace %s is not in %s", quote(pod.Namespace), shortList(m.includeNamespaces))
	case !admits(m.Namespaces, pod.Namespace):
		return fmt.Sprintf("namespace %s is not in %s", quote(pod.Namespace), shortList(m.Namespaces))
	case !satisfies(pod.NamespaceLabels, m.namespaceSelector):
		return "the namespace's labels do not satisfy " + quote(m.NamespaceLabels)
	case !admits(m.ServiceAccounts, pod.ServiceAccount):
		return fmt.Sprintf("service account %s is not in %s", quote(pod.ServiceAccount), shortList(m.ServiceAccounts))
	}
	return "the pod's labels do not satisfy " + quote(m.PodLabels)
}

// explainNoIdentity says why nothing names an identity for the caller. The pod gets this message,
// so it mentions only rules for the pod's own namespace, and never their identities.
func (p *Policy) explainNoIdentity(target *cloud, rule *Rule, caller Caller, env Env) *providers.Refusal {
	pod := caller.Pod
	who, match := "address "+caller.Addr.String(), fmt.Sprintf("{cidrs: [%s]}", caller.Addr)
	if pod != nil {
		who = fmt.Sprintf("service account %s in namespace %s", quote(pod.ServiceAccount), quote(pod.Namespace))
		match = fmt.Sprintf("{namespaces: [%s], serviceAccounts: [%s]}", quote(pod.Namespace), quote(pod.ServiceAccount))
	}
	identity := strings.Replace(target.example, "%s", "", 1)
	if env.Federated {
		identity = strings.Replace(target.example, "%s", ", via: "+string(target.exchangeVias[0]), 1)
	}

	causes := []string{"no rule matches it"}
	fix := fmt.Sprintf("add a rule with match: %s and %s to the policy", match, identity)
	if rule.Name != "" {
		causes[0] = fmt.Sprintf("its rule %q names none under %s", rule.Name, env.Cloud)
		fix = fmt.Sprintf("add %s to that rule, or put a rule with match: %s before it", identity, match)
	}
	if pod != nil {
		causes = append(causes, p.nearMisses(rule, caller, target)...)
		causes = append(causes, target.ignoredAnnotations(pod, env)...)
	}
	return noIdentity("%s has no identity: %s", who, strings.Join(causes, "; ")).WithFix("%s", fix)
}

// nearMisses describes the first few rules that give identities in the pod's namespace,
// but not to this pod.
func (p *Policy) nearMisses(own *Rule, caller Caller, target *cloud) (notes []string) {
	const shown = 3
	granting := traits{byNamespace: {caller.Pod.Namespace}, byCloud: {target.name}}
	for rule := range p.rulesFor(caller, func(*ruleList) traits { return granting }) {
		switch {
		case len(notes) == shown:
			return notes
		case len(rule.Match.CIDRs) > 0 || !rule.Match.admitsNamespace(caller.Pod.Namespace) || len(target.identities(rule)) == 0:
		case rule.Match.matches(caller):
			notes = append(notes, fmt.Sprintf("rule %q would give it one, but comes after %q", rule.Name, own.Name))
		default:
			notes = append(notes, fmt.Sprintf("rule %q is for this namespace, but %s", rule.Name, rule.Match.describe(caller)))
		}
	}
	return notes
}

// ignoredAnnotations describes annotations that were meant to name an identity, but are in
// the wrong place or turned off.
func (target *cloud) ignoredAnnotations(pod *Pod, env Env) []string {
	var notes []string
	for _, a := range target.annotations {
		_, found := a.on.lookUp(pod, a.key)
		_, onItself := onPod.lookUp(pod, a.key)
		_, onItsServiceAccount := onServiceAccount.lookUp(pod, a.key)
		switch {
		case found:
			notes = append(notes, fmt.Sprintf("%s is not read, because %s", a.key, a.whyIgnored(env)))
		case onItself || onItsServiceAccount:
			notes = append(notes, fmt.Sprintf("%s counts only as a %s", a.key, a.on))
		}
	}
	return notes
}

func noIdentity(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonNoIdentity, http.StatusNotFound, format, args...)
}
