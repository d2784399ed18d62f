package migrate

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

var kube2iamProgram = program{executable: Kube2iam, notNeeded: []string{
	"iptables", "node", "app-port", "host-ip", "host-interface", "kubeconfig", "api-server", "api-token", "insecure", "use-regional-sts-endpoint",
	"iam-role-error-ttl", "cache-resync-period", "resolve-duplicate-cache-ips", "backoff-max-interval", "backoff-max-elapsed-time",
}}

// kube2iam holds the flags that decide a pod's role.
type kube2iam struct {
	*migration
	// base is empty if kube2iam has no base ARN. It then serves only whole ARNs.
	base                               string
	roleKey, externalIDKey, allowedKey string
	restricted, byRegexp               bool
	fallback                           podIdentity
}

func (m *migration) readKube2iam() *oldTool {
	agent := m.find(kube2iamProgram, "")
	t, _ := m.newAWSTool(policy.Kube2iam, agent.flag("base-role-arn", ""))
	k := &kube2iam{
		migration:     m,
		roleKey:       agent.flag("iam-role-key", policy.AnnotationRole),
		externalIDKey: agent.flag("iam-external-id", policy.AnnotationExternalID),
		allowedKey:    agent.flag("namespace-key", policy.AnnotationAllowedRoles),
		restricted:    agent.enabled("namespace-restrictions", false),
		byRegexp:      strings.EqualFold(agent.flag("namespace-restriction-format", "glob"), "regexp"),
	}
	_, baseGiven := agent.flags["base-role-arn"]
	if agent.enabled("auto-discover-base-arn", false) || baseGiven || agent.place == "" {
		k.base = t.env.BaseRoleARN
	}
	if role := agent.flag("default-role", ""); role != "" {
		k.fallback = podIdentity{role: role, arn: wholeARN(t.env.BaseRoleARN, role)}
	}
	if agent.enabled("auto-discover-default-role", false) {
		k.fallback = podIdentity{node: true}
	}
	t.components, t.today, t.consent, t.fallback = []*component{agent}, k.today, k.consent, k.fallback
	t.allowPaths = relayedPaths(".*")

	switch {
	case k.roleKey != policy.AnnotationRole:
		t.env.Sources, t.consent = 0, nil
		m.note("imds-proxy does not read the annotation %s, so rules stand in for it. A new workload needs a new rule.", k.roleKey)
	case !k.restricted:
		m.note("kube2iam lets any pod name any role. Under imds-proxy a namespace must list its roles in %s, also for new workloads.", policy.AnnotationAllowedRoles)
	case k.byRegexp:
		t.consent = nil // kube2iam would read an added name as a wider expression
		m.note("imds-proxy reads %s as globs, so rules stand in for regular expressions. Once kube2iam is gone, rewrite those as globs and remove the rules.", policy.AnnotationAllowedRoles)
	case k.allowedKey != policy.AnnotationAllowedRoles:
		m.note("imds-proxy does not read the annotation %s. Namespaces that use a role today get a copy of it as %s; others will need one.", k.allowedKey, policy.AnnotationAllowedRoles)
	}
	if k.externalIDKey != policy.AnnotationExternalID {
		m.note("imds-proxy does not read the annotation %s, so pods that have it get rules.", k.externalIDKey)
	}
	return t
}

func (k *kube2iam) today(p *pod) podIdentity {
	identity := k.fallback
	if role, annotated := p.Metadata.Annotations[k.roleKey]; annotated {
		identity = podIdentity{role: role, arn: wholeARN(k.base, role)}
		if role == "" || !policy.IsARN(identity.arn) || k.restricted && identity.arn != k.fallback.arn && !k.allows(p.Namespace(), identity.arn) {
			return podIdentity{}
		}
	}
	if identity.arn != "" {
		identity.externalID = p.Metadata.Annotations[k.externalIDKey]
	}
	return identity
}

func (k *kube2iam) allows(namespace, arn string) bool {
	return slices.ContainsFunc(k.patterns(namespace, k.allowedKey), func(pattern string) bool {
		if k.byRegexp {
			return search(wholeARN(k.base, pattern), arn)
		}
		return policy.Glob(wholeARN(k.base, pattern), arn)
	})
}

func (k *kube2iam) patterns(namespace, key string) []string {
	var patterns []string
	if json.Unmarshal([]byte(k.Namespaces[namespace].Annotations[key]), &patterns) != nil {
		return nil
	}
	return patterns
}

func (k *kube2iam) consent(namespace string, roles []podIdentity) (key, value string, ok bool) {
	patterns := k.patterns(namespace, policy.AnnotationAllowedRoles)
	if k.restricted {
		patterns = append(patterns, k.patterns(namespace, k.allowedKey)...)
	}
	for _, role := range roles {
		patterns = append(patterns, role.role)
	}
	slices.Sort(patterns)
	list, err := json.Marshal(slices.Compact(patterns))
	return policy.AnnotationAllowedRoles, string(list), err == nil
}
