package migrate

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

var (
	// nameLabels usually tell one workload from another.
	nameLabels = []string{"app.kubernetes.io/name", "app", "k8s-app", "name"}
	// transientLabels do not outlive a rollout or a run.
	transientLabels = []string{
		"pod-template-hash", "rollouts-pod-template-hash", "controller-revision-hash", "pod-template-generation",
		"controller-uid", "job-name", "batch.kubernetes.io/controller-uid", "batch.kubernetes.io/job-name",
		"batch.kubernetes.io/job-completion-index", "statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index",
		"app.kubernetes.io/version", "version", "helm.sh/chart", "chart", "topology.kubernetes.io/zone", "topology.kubernetes.io/region",
	}
)

// addRules gives a rule to each pod that annotations do not keep as it is. A
// rule never takes in a pod that has another identity today.
func (p *planner) addRules(unaided *policy.Policy) {
	// Pods that an exception's rule matches never reach these rules.
	reachable := slices.DeleteFunc(slices.Clone(p.Pods), func(pod *pod) bool {
		_, served := p.served[pod]
		return !served || slices.ContainsFunc(p.tool.exceptions, func(r policy.Rule) bool { return len(matched(r.Match, pod)) > 0 })
	})
	neighbours := map[string][]*pod{}
	for _, pod := range reachable {
		neighbours[pod.Namespace()] = append(neighbours[pod.Namespace()], pod)
	}
	covered := map[*pod]bool{}
	for _, subject := range reachable {
		today := p.served[subject]
		if covered[subject] || accessOf(p.decide(unaided, subject).Grant).same(today) {
			continue
		}
		if today.none() && p.tool.fallback.none() {
			continue // a rule without an identity keeps a pod only from the fallback
		}
		for _, match := range matchesFor(subject) {
			rule := today.rule(p.tool.env.Cloud)
			rule.Name, rule.Match = subject.Namespace()+"-"+subject.ServiceAccount(), match
			if len(match.ServiceAccounts) == 0 {
				rule.Name = subject.Namespace() + "-" + subject.Metadata.Labels[policy.LabelBinding]
			}
			taken := matched(match, neighbours[subject.Namespace()]...)
			if slices.ContainsFunc(taken, func(other *pod) bool { return !p.served[other].same(today) }) {
				continue
			}
			if _, err := load(rule); err != nil {
				break // the pod's own values are malformed, and it is listed as differing
			}
			p.rules = append(p.rules, rule)
			for _, pod := range taken {
				covered[pod] = true
			}
			break
		}
	}
}

// matchesFor lists ways to select a pod and its successors, the best first.
func matchesFor(p *pod) []policy.Match {
	namespace := []string{p.Namespace()}
	var matches []policy.Match
	if binding := p.Metadata.Labels[policy.LabelBinding]; binding != "" {
		matches = append(matches, policy.Match{Namespaces: namespace, PodLabels: policy.LabelBinding + "=" + binding})
	}
	lasting := maps.Clone(p.Metadata.Labels)
	maps.DeleteFunc(lasting, func(key, _ string) bool { return slices.Contains(transientLabels, key) })
	var selectors []string
	for _, key := range nameLabels {
		if value, found := lasting[key]; found {
			selectors = append(selectors, key+"="+value)
		}
	}
	selectors = append(selectors, labels.Set(lasting).String())
	if p.ServiceAccount() != "default" { // which any later pod may share
		selectors = slices.Insert(selectors, 0, "")
	}
	for _, selector := range selectors {
		matches = append(matches, policy.Match{Namespaces: namespace, ServiceAccounts: []string{p.ServiceAccount()}, PodLabels: selector})
	}
	return matches
}

// matched applies one of this package's matches, which have no wildcards.
func matched(match policy.Match, pods ...*pod) []*pod {
	selector, err := labels.Parse(match.PodLabels)
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(pods), func(p *pod) bool {
		otherAccount := len(match.ServiceAccounts) > 0 && match.ServiceAccounts[0] != p.ServiceAccount()
		return match.Namespaces[0] != p.Namespace() || otherAccount || !selector.Matches(labels.Set(p.Metadata.Labels))
	})
}
