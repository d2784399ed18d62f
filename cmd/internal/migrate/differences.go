package migrate

import (
	"fmt"
	"slices"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// differences lists every pod whose identity or access the plan does not keep.
func (p *planner) differences(rules *policy.Policy) []Difference {
	agent := p.tool.components[0]
	differences := []Difference{}
	for _, pod := range p.Pods {
		if by := p.blocked[pod]; by != nil && !p.tool.today(pod).none() {
			differences = append(differences, denied(pod, p.tool.today(pod).String(), by))
		}
		today, served := p.served[pod]
		if !served {
			continue
		}
		grant := p.decide(rules, pod).Grant
		after, reasons := accessOf(grant), slices.Clone(today.lost)
		if node := pod.Spec.NodeName; node != "" && len(agent.nodes) > 0 && !agent.nodes[node] && !after.node {
			today = access{node: true}
			reasons = append(reasons, fmt.Sprintf("%s does not run on node %s, so the pod reaches the real metadata service unless a hop limit stops it; "+
				"give it a rule, or keep imds-proxy off that node with the chart value nodeSelector", agent.name, node))
		} else if !after.same(today) {
			reasons = append(reasons, whyDifferent(today, grant))
		}
		if today.session != "" && grant.AWS != nil && grant.AWS.SessionName == "" {
			reasons = append(reasons, "its role comes from a rule, so its session is no longer named by "+policy.AnnotationSessionName)
		}
		if today.node && len(grant.AzureReserved) > 0 {
			reasons = append(reasons, "via: node excludes the identities that other rules name; list any that this pod uses in its rule too")
		}
		if len(reasons) > 0 {
			differences = append(differences, Difference{Pod: pod.Name(), Today: today.String(), After: after.String(), Reasons: reasons})
		}
	}
	return differences
}

func whyDifferent(today access, grant providers.Grant) string {
	switch {
	case grant.NoIdentity != nil && grant.NoIdentity.Reason != providers.ReasonNoIdentity:
		return grant.NoIdentity.Error()
	case today.none():
		return "the old tool gives it nothing, but its annotations, or the last rule, name an identity that imds-proxy serves"
	}
	return "no rule can give it today's identity: that is malformed, or only its name sets the pod apart from others of its service account; give it its own service account or label"
}
