package policy

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Env is what a decision depends on besides the policy and the caller.
type Env struct {
	// Cloud is the cloud that the decision is for.
	Cloud providers.CloudName
	// Federated is set if Cloud is not the node's home cloud.
	Federated bool
	// BaseRoleARN ends in a slash. It is empty until the node is discovered.
	BaseRoleARN string
	Sources     Sources
	// Tokenless is --tokenless-credentials.
	Tokenless bool
}

// Decision is what a caller may have. The zero value refuses.
type Decision struct {
	// Refusal is set when the caller may have nothing, not even metadata.
	Refusal *providers.Refusal
	Grant   providers.Grant
	// Source says where the identity, or the refusal of one, came from.
	Source string
	// Identities names what was granted: role ARNs, client ids, or "node".
	Identities []string
	// Named is set if a rule or an annotation names an identity in the cloud, even if that
	// identity is refused. A federated cloud answers only callers for which it is set.
	Named bool
	// HasTokenFile is set on a pod that exchanges its own token in this cloud, and
	// so is not expected to call.
	HasTokenFile bool
	// Overridden describes each annotation whose identity the rule replaces with its own.
	Overridden []string

	admitted bool
}

// Access returns the grant, or why there is none at all.
func (d Decision) Access() (providers.Grant, *providers.Refusal) {
	switch {
	case d.Refusal != nil:
		return providers.Grant{Rule: d.Grant.Rule}, d.Refusal
	case !d.admitted:
		return providers.Grant{}, notReady("no decision has been made for this caller")
	}
	return d.Grant, nil
}

// Step is one rule that was tried.
type Step struct {
	Rule    string `json:"rule"`
	Outcome string `json:"outcome"`
	Matched bool   `json:"matched"`
}

// Decide says what a caller may have. It depends on its arguments alone.
func (p *Policy) Decide(caller Caller, env Env) Decision {
	return p.decide(p.firstMatch(caller, func(*Rule, mismatch) {}), caller, env)
}

// Explain is Decide, with each rule that was tried and why it did not match.
func (p *Policy) Explain(caller Caller, env Env) (Decision, []Step) {
	var steps []Step
	found := p.firstMatch(caller, func(rule *Rule, result mismatch) {
		step := Step{Rule: rule.label(), Outcome: rule.Match.describe(result, caller), Matched: result == noMismatch}
		switch {
		case step.Matched && rule.refusal != nil:
			step.Outcome = "matches, but has a fault, so its pods are refused"
		case step.Matched && rule.Include != "":
			step.Outcome, step.Matched = "it is included for this namespace, so its rules are tried and its mayClaim applies", false
		}
		steps = append(steps, step)
	})
	return p.decide(found, caller, env), steps
}

// RuleOf returns the caller's rule, if it has one.
func (p *Policy) RuleOf(caller Caller) (Rule, bool) {
	rule := p.firstMatch(caller, func(*Rule, mismatch) {}).rule
	return *rule, rule.Name != ""
}

// matchResult is the rule that a caller matches, and the caps that apply to the caller.
type matchResult struct {
	// rule is an empty Rule if none matches.
	rule *Rule
	// include is the entry that includes the rule's file, or nil for a rule of the main file.
	include *Rule
	// caps are the other rules and includes that limit the caller's annotations.
	caps []*Rule
}

// firstMatch finds the caller's rule, and calls tried for each rule that it tests.
func (p *Policy) firstMatch(caller Caller, tried func(*Rule, mismatch)) matchResult {
	matches := func(rule *Rule) bool {
		result := rule.Match.firstMismatch(caller)
		tried(rule, result)
		return result == noMismatch
	}
	// Every include that matches caps the caller, even if no rule of its file does. Otherwise
	// a team could lift its cap by leaving a pod out of its file.
	var includes []*Rule
	for i, rule := range p.rules {
		if !matches(rule) {
			continue
		}
		if rule.Include == "" || rule.refusal != nil {
			return matchResult{rule: rule, caps: append(includes, inheritedCaps(rule, p.rules[i+1:], caller)...)}
		}
		includes = append(includes, rule)
		if j := slices.IndexFunc(rule.includedRules(), matches); j >= 0 {
			return matchResult{rule: rule.includedRules()[j], include: rule, caps: includes}
		}
	}
	return matchResult{rule: &Rule{}, caps: includes}
}

func (p *Policy) decide(found matchResult, caller Caller, env Env) Decision {
	rule, refusal := found.rule, found.rule.refusal
	if rule.Deny {
		refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "rule %q denies this caller the metadata service", rule.Name).
			WithFix("to allow it, put a rule that matches it before that one in the policy")
	}
	if refusal != nil {
		return Decision{Refusal: new(*refusal), Grant: providers.Grant{Rule: rule.label()}, Source: rule.title()}
	}
	d := Decision{admitted: true}
	switch c := cloudNamed(env.Cloud); {
	case c != nil:
		d = p.identify(c, found, caller, env)
	case env.Cloud == "":
		d.Grant.NoIdentity = notReady("the node's cloud is not known yet")
	case env.Cloud == providers.None:
		d.Grant.RelayPaths = rule.RelayPaths
		d.Grant.NoIdentity = noIdentity("the node is in no cloud").WithFix("give the pod an identity in a cloud that --federate lists")
	default:
		d.Grant.NoIdentity = noIdentity("the policy has no identities for the cloud %q", env.Cloud).WithFix("use one of %s", strings.Join(cloudNames(), ", "))
	}
	d.Grant.Rule, d.Grant.Tokenless = rule.Name, rule.Tokenless || env.Tokenless
	for _, entry := range rule.AllowPaths {
		if strings.HasPrefix(entry, "/") {
			d.Grant.AllowPaths = append(d.Grant.AllowPaths, entry)
		} else {
			d.Grant.AllowGroups = append(d.Grant.AllowGroups, providers.PathGroup(entry))
		}
	}
	return d
}

// candidate holds the identities that a rule or an annotation names in one cloud, before
// any cap is applied.
type candidate struct {
	source     string
	identities []Identity
	// grant has the same identities in the provider's form. Its other fields are zero.
	grant providers.Grant
	// refusal, if set, voids the identities.
	refusal *providers.Refusal
	// withheld is set for an annotation that the cloud's own webhook would not act on, because
	// it is empty or the pod skips containers.
	withheld bool
}

// identify chooses between the rule's identity and the pod's annotations, and applies the
// caps.
func (p *Policy) identify(target cloud, found matchResult, caller Caller, env Env) Decision {
	spec, rule, pod := target.spec(), found.rule, caller.Pod
	named := len(target.identities(rule)) > 0
	d := Decision{admitted: true}
	d.HasTokenFile = pod != nil && slices.ContainsFunc(pod.TokenVariables, func(name string) bool { return slices.Contains(spec.tokenVariables, name) })

	var c *candidate
	if pod != nil && (!named || rule.Fallback) {
		c = spec.annotated(pod, env)
	}
	switch {
	case c != nil:
		for _, by := range append(found.caps, rule) {
			c.applyCap(by, spec, pod, env)
		}
	case named:
		c = p.ruleCandidate(target, rule, pod, env)
		if pod != nil {
			d.Overridden = spec.overridden(c, pod, env)
		}
		if found.include != nil {
			c.applyCap(found.include, spec, pod, env)
		}
	default:
		d.Grant.NoIdentity = p.explainNoIdentity(spec, rule, caller, env)
		return d
	}
	d.Source, d.Named, d.Grant.NoIdentity = c.source, true, c.refusal
	if c.refusal == nil {
		d.Grant = c.grant
		for _, id := range c.identities {
			d.Identities = append(d.Identities, id.label())
		}
	}
	return d
}

func (p *Policy) ruleCandidate(target cloud, rule *Rule, pod *Pod, env Env) *candidate {
	c := &candidate{source: fmt.Sprintf("rule %q", rule.Name)}
	if rule.Fallback {
		c.source = "fallback " + c.source
	}
	// If one identity cannot be federated, all are refused, since leaving it out could make
	// another identity the default.
	for _, id := range target.identities(rule) {
		if env.Federated && !ExchangesToken(id.Via) {
			c.refusal = noIdentity("rule %q reaches %s by via: %s, which works only on a node in that cloud", rule.Name, env.Cloud, id.Via).
				WithFix("write via: %s in that rule, and have the identity trust the pod's service account", target.spec().exchangeVias[0])
			return c
		}
	}
	c.refusal = target.grant(c, p, rule, pod, env)
	return c
}

func notReady(message string) *providers.Refusal {
	return providers.Refuse(providers.ReasonNotReady, http.StatusServiceUnavailable, "%s", message).WithFix("try again shortly")
}
