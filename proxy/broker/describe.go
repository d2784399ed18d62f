package broker

import (
	"cmp"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Status describes a caller by the verdict that its requests get. Call it only
// once the broker is ready.
func (b *Broker) Status(caller policy.Caller) report.PodStatus {
	verdict := b.decide(caller)
	own := verdict.Clouds[home]
	status := report.PodStatus{
		Caller: own.Access.Caller,
		Rule:   own.Access.Grant.Rule,
	}
	if caller.Pod != nil {
		status.HostNetwork, status.RuntimeClass = caller.Pod.HostNetwork, caller.Pod.RuntimeClass
	}
	for index, in := range verdict.Clouds {
		if index != home && !in.Decision.Named {
			continue
		}
		cloud := report.CloudStatus{
			Cloud: in.Cloud, Federated: index != home, Identities: in.Decision.Identities, Source: in.Decision.Source,
			HasTokenFile: in.Decision.HasTokenFile, Refusal: cmp.Or(in.Refusal, in.Access.Grant.NoIdentity),
		}
		status.Clouds = append(status.Clouds, cloud)
		status.Overridden = append(status.Overridden, in.Decision.Overridden...)
		if in.Refusal == nil && !status.HostNetwork {
			status.Credentials = append(status.Credentials, b.clouds[index].Credentials(&in.Access)...)
		}
	}
	return status
}

// Explain is Status, with the home cloud's grant and the rules that were tried.
func (b *Broker) Explain(caller policy.Caller) report.Explanation {
	explanation := report.Explanation{Known: true, PodStatus: b.Status(caller), Rules: []report.RuleStep{}}
	verdict := b.decide(caller)
	if own := verdict.Clouds[home]; own.Refusal == nil {
		explanation.Grant = &own.Access.Grant
	}
	_, steps := verdict.terms.Policy.Explain(caller, verdict.terms.Env)
	for _, step := range steps {
		explanation.Rules = append(explanation.Rules, report.RuleStep{Rule: step.Rule, Matched: step.Matched, Outcome: step.Outcome})
	}
	return explanation
}
