package policy

import (
	"cmp"
	"regexp"

	"github.com/imds-proxy/imds-proxy/providers"
)

// The annotation of IAM roles for service accounts, and its source.
const (
	annotationRoleARN = "eks.amazonaws.com/role-arn"
	annotationSkipAWS = "eks.amazonaws.com/skip-containers"

	IRSA Sources = 1 << 0
)

var awsSpec = cloudSpec{
	section:      section{string(providers.AWS), []string{"role", "via", "externalId", "session", "sessionTags", "policyArns"}},
	example:      "aws: {role: ROLE%s}",
	exchangeVias: []providers.Via{providers.ViaWebIdentity},
	annotations: []annotation{
		{sources: map[Sources]string{IRSA: "irsa"}, on: onServiceAccount, key: annotationRoleARN, skip: annotationSkipAWS, read: readRoleARN},
		{sources: map[Sources]string{Kube2iam: "kube2iam", Kiam: "kiam"}, on: onPod, key: AnnotationRole, homeOnly: true, read: readPodRole},
	},
	annotationPrefixes: []string{"eks.amazonaws.com", "iam.amazonaws.com"},
	tokenVariables:     []string{"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"},
	normalizePattern:   templated(normalizeRolePattern),
	complete:           resolveRole,
	bases:              baseARNs,
	pathSyntax:         regexp.MustCompile(`(?i)^/(latest|1\.0|\d{4}-\d\d-\d\d)(/|$)`),
	pathHint:           "/latest on AWS",
}

// AWS is a rule's identity on AWS.
type AWS struct {
	// Role is an ARN, or a name that the base ARN completes. It may be a template.
	Role        string        `json:"role,omitempty" yaml:"role,omitempty"`
	Via         providers.Via `json:"via,omitempty" yaml:"via,omitempty"`
	ExternalID  string        `json:"externalId,omitempty" yaml:"externalId,omitempty"`
	Session     string        `json:"session,omitempty" yaml:"session,omitempty"`
	SessionTags bool          `json:"sessionTags,omitempty" yaml:"sessionTags,omitempty"`
	PolicyARNs  []string      `json:"policyArns,omitempty" yaml:"policyArns,omitempty"`
}

const (
	// The values of aws.session.
	sessionPerPod            = "pod"
	sessionPerServiceAccount = "service-account"
	// maxPolicyARNs is the limit of STS.
	maxPolicyARNs = 10
)

type awsCloud struct{}

func (awsCloud) spec() *cloudSpec { return &awsSpec }

func (awsCloud) parse(r *fileReader, aws field, rule *Rule) {
	before := len(r.problems)
	f := r.fields(aws, awsSpec.section)
	via := r.text(f["via"], oneOf(providers.ViaAssumeRole, providers.ViaWebIdentity, providers.ViaNode))
	keysValid := len(r.problems) == before
	identity := &AWS{
		Role:        r.text(f["role"], templated(normalizeRole)),
		Via:         cmp.Or(providers.Via(via), providers.ViaAssumeRole),
		ExternalID:  r.text(f["externalId"], normalizeExternalID),
		SessionTags: r.boolean(f["sessionTags"]),
		PolicyARNs:  r.list(f["policyArns"], normalizePolicyARN),
	}
	rule.AWS = identity
	if r.text(f["session"], oneOf(sessionPerServiceAccount, sessionPerPod)) == sessionPerPod {
		identity.Session = sessionPerPod
	}
	if len(identity.PolicyARNs) > maxPolicyARNs {
		r.add(f["policyArns"].line, "policyArns has %d entries, and STS takes at most %d", len(identity.PolicyARNs), maxPolicyARNs)
	}
	if !identity.SessionTags {
		delete(f, "sessionTags")
	}
	switch identity.Via {
	case providers.ViaNode:
		r.refuseKeys(f, "via: node, which serves the node's own session", "role", "externalId", "session", "sessionTags", "policyArns")
		return
	case providers.ViaWebIdentity:
		r.refuseKeys(f, "via: web-identity, for which STS does not take it", "externalId", "sessionTags")
	}
	if keysValid && !f["role"].isSet() {
		r.add(aws.line, "aws names no role; add role, or via: node")
	}
}

func (awsCloud) identities(rule *Rule) []Identity {
	if rule.AWS == nil {
		return nil
	}
	return []Identity{{rule.AWS.Via, rule.AWS.Role}}
}

func (awsCloud) grant(c *candidate, _ *Policy, rule *Rule, pod *Pod, env Env) *providers.Refusal {
	role := rule.AWS.Role
	if isTemplate(role) {
		var refusal *providers.Refusal
		if role, refusal = resolveRole(role, pod, env); refusal != nil {
			return refusal
		}
		if _, err := normalizeRole(role); err != nil {
			return noIdentity("rule %q gives this pod the role %s, which %v", rule.Name, quote(role), err).
				WithFix("shorten the service account's name, or give the pod a rule of its own")
		}
	}
	return c.setRole(env, providers.AWSIdentity{
		Via: rule.AWS.Via, Role: role, ExternalID: rule.AWS.ExternalID,
		SessionPerPod: rule.AWS.Session == sessionPerPod, SessionTags: rule.AWS.SessionTags, PolicyARNs: rule.AWS.PolicyARNs,
	})
}

func (awsCloud) review(r *fileReader, rule *Rule) {
	static := len(rule.Match.CIDRs) > 0 && rule.AWS != nil
	if static && rule.AWS.Session == sessionPerPod {
		r.add(rule.line, "rule %q has session: pod, which changes nothing for static callers: their session is named after the rule", rule.Name)
	}
	if static && rule.AWS.SessionTags {
		r.add(rule.line, "rule %q has sessionTags, which changes nothing for static callers: the tags describe a pod", rule.Name)
	}
	r.warnOfCredentialPaths(rule, "-credentials")
}

func readRoleARN(c *candidate, pod *Pod, env Env) *providers.Refusal {
	role, refusal := readAnnotation("service account", pod.ServiceAccountAnnotations, annotationRoleARN, normalizeRole)
	if refusal != nil {
		return refusal
	}
	return c.setRole(env, providers.AWSIdentity{Via: providers.ViaWebIdentity, Role: role})
}

// setRole puts the identity into the candidate, with its role completed.
func (c *candidate) setRole(env Env, identity providers.AWSIdentity) (refusal *providers.Refusal) {
	if identity.Via != providers.ViaNode {
		if identity.Role, refusal = env.completeRole(identity.Role); refusal != nil {
			return refusal
		}
	}
	c.grant.AWS, c.identities = &identity, []Identity{{identity.Via, identity.Role}}
	return nil
}
