package migrate

import (
	"regexp"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

var (
	kiamAgent     = program{Kiam, "agent", kiamNotNeeded}
	kiamServer    = program{Kiam, "server", kiamNotNeeded}
	kiamNotNeeded = []string{
		"iptables", "iptables-remove", "port", "host", "host-interface", "kubeconfig", "sync", "fetchers", "prefetch-buffer-size", "allow-ip-query",
		"bind", "cert", "key", "ca", "server-address", "server-address-refresh", "gateway-timeout-creation", "pprof-listen-addr",
		"tls-min-version", "tls-cipher-suites", "role-base-arn-autodetect", "grpc-keepalive-time-duration", "grpc-keepalive-timeout-duration",
		"grpc-keepalive-permit-without-stream", "grpc-max-connection-idle-duration", "grpc-max-connection-age-duration", "grpc-max-connection-age-grace-duration",
	}
)

// kiam holds the flags that decide a pod's role.
type kiam struct {
	*migration
	server *component
	base   string
	// baseKnown is false if base is a guess, which must not be written into an annotation.
	baseKnown        bool
	version3, strict bool
}

func (m *migration) readKiam() *oldTool {
	agent := m.find(kiamAgent, "")
	server := m.find(kiamServer, agent.namespace)
	t, baseKnown := m.newAWSTool(policy.Kiam, server.flag("role-base-arn", ""))
	k := &kiam{
		migration: m, server: server, base: t.env.BaseRoleARN, baseKnown: baseKnown,
		version3: server.container.olderThan("4.0"),
		strict:   !server.enabled("disable-strict-namespace-regexp", false),
	}
	t.components, t.today, t.consent = []*component{agent, server}, k.today, k.consent

	routes := agent.flag("allow-route-regexp", agent.flag("whitelist-route-regexp", "^$"))
	t.allowPaths = relayedPaths(routes)
	if !search(routes, "/latest/meta-data/instance-id") || !search(routes, "/latest/meta-data/placement/region") {
		m.note("kiam hides the metadata that does not match %s. imds-proxy serves harmless metadata, such as the region, to every pod that is not denied.", routes)
	}
	if k.version3 || !k.strict {
		m.note("This kiam searches for %s anywhere in the role; imds-proxy matches it against the whole ARN. Roles that no workload uses today may need it rewritten.", policy.AnnotationPermitted)
	}
	switch role := server.flag("assume-role-arn", ""); {
	case role == "":
		m.note("Trust policies name the role of kiam's server, and imds-proxy calls STS as each node. Set aws.intermediateRole to the server's role, and let the nodes' roles assume it.")
	case policy.IsARN(role) || baseKnown:
		m.report.Values.AWS.IntermediateRole = wholeARN(k.base, role)
		m.note("Before installing, let the role of every node assume %s, which only kiam's server does today.", m.report.Values.AWS.IntermediateRole)
	default:
		m.note("Set aws.intermediateRole to the whole ARN of the role %s, and let the role of every node assume it.", role)
	}
	return t
}

func (k *kiam) today(p *pod) podIdentity {
	if k.server.runs(p) {
		return podIdentity{node: true}
	}
	annotations := p.Metadata.Annotations
	role := strings.TrimPrefix(annotations[policy.AnnotationRole], "/")
	identity := podIdentity{role: role, arn: wholeARN(k.base, role)}
	permitted := k.Namespaces[p.Namespace()].Annotations[policy.AnnotationPermitted]
	if role == "" || permitted == "" {
		return podIdentity{}
	}
	subject := identity.arn
	if k.version3 {
		subject = annotations[policy.AnnotationRole]
	} else if k.strict {
		permitted = "^" + permitted + "$" // kiam adds the anchors without a group
	}
	if !search(permitted, subject) {
		return podIdentity{}
	}
	identity.externalID, identity.session = annotations[policy.AnnotationExternalID], annotations[policy.AnnotationSessionName]
	return identity
}

func (k *kiam) consent(namespace string, roles []podIdentity) (key, value string, ok bool) {
	alternatives := []string{k.Namespaces[namespace].Annotations[policy.AnnotationPermitted]}
	for _, role := range roles {
		if !k.baseKnown && !policy.IsARN(role.role) {
			return "", "", false
		}
		alternatives = append(alternatives, regexp.QuoteMeta(role.arn))
	}
	// Without the group, kiam's ^ and $ would apply only to the first and the last alternative.
	value = "(?:" + strings.Join(alternatives, "|") + ")"
	return policy.AnnotationPermitted, value, policy.CheckRegexp(value) == nil
}
