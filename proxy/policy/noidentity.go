package policy

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// explainNoIdentity says why nothing names an identity for the caller. The caller reads
// the message, so it mentions only rules for the caller's own namespace, and never their
// identities.
func (p *Policy) explainNoIdentity(spec *cloudSpec, rule *Rule, caller Caller, env Env) *providers.Refusal {
	pod := caller.Pod
	who, match := "address "+caller.Addr.String(), fmt.Sprintf("{cidrs: [%s]}", caller.Addr)
	if pod != nil {
		who = fmt.Sprintf("service account %s in namespace %s", quote(pod.ServiceAccount), quote(pod.Namespace))
		match = fmt.Sprintf("{namespaces: [%s], serviceAccounts: [%s]}", quote(pod.Namespace), quote(pod.ServiceAccount))
	}
	identity := strings.Replace(spec.example, "%s", "", 1)
	if env.Federated {
		identity = strings.Replace(spec.example, "%s", ", via: "+string(spec.exchangeVias[0]), 1)
	}

	causes := []string{"no rule matches it"}
	fix := fmt.Sprintf("add a rule with match: %s and %s to the policy", match, identity)
	if rule.Name != "" {
		causes[0] = fmt.Sprintf("its rule %q names none under %s", rule.Name, env.Cloud)
		fix = fmt.Sprintf("add %s to that rule, or put a rule with match: %s before it", identity, match)
	}
	if pod != nil {
		causes = append(causes, p.nearMisses(rule, caller, env.Cloud)...)
		causes = append(causes, spec.ignoredAnnotations(pod, env)...)
	}
	return noIdentity("%s has no identity: %s", who, strings.Join(causes, "; ")).WithFix("%s", fix)
}

// nearMisses describes the rules that give identities in the pod's namespace, but not to
// this pod.
func (p *Policy) nearMisses(own *Rule, caller Caller, cloud providers.CloudName) []string {
	const shown = 3
	var closest, others []string
	for rule := range p.everyRule() {
		// The cheap tests come first, since plan asks this of a whole cluster.
		result := rule.Match.firstMismatch(caller)
		if result != noMismatch && result != mismatchServiceAccount && result != mismatchPodLabels && result != mismatchNamespaceLabels || len(rule.Identities(cloud)) == 0 {
			continue
		}
		text := func() string {
			return fmt.Sprintf("rule %q is for this namespace, but %s", rule.Name, rule.Match.describe(result, caller))
		}
		if result == noMismatch {
			closest = append(closest, fmt.Sprintf("rule %q would give it one, but comes after %q", rule.Name, own.Name))
		} else if _, misspelt := nearest(caller.Pod.ServiceAccount, rule.Match.ServiceAccounts); misspelt || result != mismatchServiceAccount {
			closest = append(closest, text())
		} else if len(others) < shown {
			others = append(others, text())
		}
		if len(closest) == shown {
			break
		}
	}
	closest = append(closest, others...)
	return closest[:min(len(closest), shown)]
}

// ignoredAnnotations describes annotations that were meant to name an identity, but are in
// the wrong place or turned off.
func (spec *cloudSpec) ignoredAnnotations(pod *Pod, env Env) []string {
	var notes []string
	for _, a := range spec.annotations {
		_, found := a.on.lookUp(pod, a.key)
		_, onItself := onPod.lookUp(pod, a.key)
		_, onItsServiceAccount := onServiceAccount.lookUp(pod, a.key)
		switch {
		case found:
			notes = append(notes, fmt.Sprintf("%s is not read, because %s", a.key, a.whyIgnored(env)))
		case onItself && a.on == onServiceAccount:
			notes = append(notes, a.key+" counts only as an annotation of the service account")
		case onItsServiceAccount && a.on == onPod:
			notes = append(notes, a.key+" counts only as an annotation of the pod")
		}
	}
	return notes
}

func noIdentity(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonNoIdentity, http.StatusNotFound, format, args...)
}
