package migrate

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestKube2iam(t *testing.T) {
	const allowed, usual = "iam.amazonaws.com/allowed-roles", "sources [kube2iam] tokenless true"
	tool := func(args ...string) string {
		return daemonSet("jtblin/kube2iam:0.15.0", append(args, "--base-role-arn="+base)...)
	}
	renamed := func(name, labels, role, spec string) string {
		return object("Pod", name, fmt.Sprintf("labels: {%s}, annotations: {corp/role: %s}", labels, role), spec)
	}
	runPlanCases(t, []planCase{
		{"without restrictions, namespaces agree to the roles in use",
			[]string{tool(), withRole("a/1", "x"), withRole("a/2", "x"), withRole("a/3", "y"), namespace("b", allowed, `["old"]`), withRole("b/1", "z")},
			[]string{usual, `annotate a ["x","y"]`, `annotate b ["old","z"]`}},
		{"a pod that is refused today gains nothing",
			[]string{tool("--namespace-restrictions"), namespace("a", allowed, `["team/*"]`), withRole("a/1", "team/x"), withRole("a/2", "admin")},
			[]string{usual}},
		{"the default role is a fallback, and may be named",
			[]string{tool("--namespace-restrictions=true", "--default-role", "basic"), withRole("a/1", "basic"), object("Pod", "a/2", "", "")},
			[]string{usual, "rule * -> assume-role basic", `annotate a ["basic"]`}},
		{"a switch does not take the next word as its value",
			[]string{tool("--auto-discover-default-role", "false"), object("Pod", "a/1", "", "")},
			[]string{usual, "rule * -> node"}},
		{"a discovered default role is the node's",
			[]string{tool("--auto-discover-default-role"), object("Pod", "a/1", "", "")},
			[]string{usual, "rule * -> node"}},
		{"without a base ARN, a bare wildcard reaches other accounts",
			[]string{daemonSet("kube2iam", "--namespace-restrictions"), namespace("a", allowed, `["*"]`),
				withRole("a/1", base+"x"), withRole("a/2", base+"x"), withRole("a/3", "arn:aws:iam::444455556666:role/y")},
			[]string{usual, `annotate a ["*","arn:aws:iam::444455556666:role/y"]`}},
		{"a renamed namespace key is copied",
			[]string{tool("--namespace-restrictions", "--namespace-key=corp/roles"), namespace("a", "corp/roles", `["x*"]`), withRole("a/1", "x1")},
			[]string{usual, `annotate a ["x*","x1"]`}},
		{"regular expressions become rules",
			[]string{tool("--namespace-restrictions", "--namespace-restriction-format=regexp"), namespace("a", allowed, `["x\\d"]`),
				object("Pod", "a/1", "annotations: {iam.amazonaws.com/role: x1}", "serviceAccountName: api")},
			[]string{usual, "rule a api -> assume-role x1"}},
		{"a renamed external id becomes a rule",
			[]string{tool("--iam-external-id=corp/id"), object("Pod", "a/1", "annotations: {iam.amazonaws.com/role: x, corp/id: id-1}", "serviceAccountName: api")},
			[]string{usual, "rule a api -> assume-role x id-1"}},
		{"a renamed role key becomes rules that take in no neighbour",
			[]string{tool("--iam-role-key=corp/role"),
				renamed("a/api-1", "app: api", "x", "serviceAccountName: api"), renamed("a/api-2", "app: api", "x", "serviceAccountName: api"),
				renamed("a/blue", "app: web, colour: blue, pod-template-hash: abc", "b", ""), renamed("a/green", "app: web, colour: green", "g", ""),
				renamed("a/job", "app: job", "j", ""), withRole("a/ignored", "admin")},
			[]string{"sources [] tokenless true", "rule a api -> assume-role x", "rule a default app=web,colour=blue -> assume-role b",
				"rule a default app=web,colour=green -> assume-role g", "rule a default app=job -> assume-role j"}},
		{"pods that no rule can tell apart are listed",
			[]string{tool("--iam-role-key=corp/role"), renamed("a/1", "app: same", "x", ""), renamed("a/2", "app: same", "z", "")},
			[]string{"sources [] tokenless true", "differs a/1: no rule can give it...", "differs a/2: no rule can give it..."}},
		{"a pod that is refused today is kept from the fallback",
			[]string{tool("--iam-role-key=corp/role", "--namespace-restrictions", "--default-role=basic"), renamed("a/1", "app: a", "admin", "")},
			[]string{"sources [] tokenless true", "rule a default app=a ->", "rule * -> assume-role basic"}},
		{"a pod on a node without the old tool is listed",
			[]string{object("Pod", "kube-system/k", "", "hostNetwork: true, nodeName: one, "+running("kube2iam")),
				object("Pod", "a/1", "", "nodeName: one"), object("Pod", "a/2", "", "nodeName: two")},
			[]string{usual, "differs a/2: kube2iam does not run on node two..."}},
		{"flags are read through a shell",
			[]string{object("DaemonSet", "kube-system/k", "", `template: {spec: {containers: [{image: mirror/corp-kube2iam, command: [/bin/sh, -c, "exec kube2iam \\\n --default-role=\"basic\""]}]}}`)},
			[]string{usual, "rule * -> assume-role basic"}},
	})
}

func TestKiam(t *testing.T) {
	const permitted, usual = "iam.amazonaws.com/permitted", "sources [kiam] tokenless true"
	agent := daemonSet("uswitch/kiam:v4.2", "agent")
	server := func(version string, args ...string) string {
		return object("Pod", "kube-system/server", "", "hostNetwork: true, "+running("uswitch/kiam:"+version, append([]string{"server"}, args...)...))
	}
	withBase := "--role-base-arn=" + base
	runPlanCases(t, []planCase{
		{"version 4 needs nothing",
			[]string{agent, server("v4.2", withBase, "--assume-role-arn=server"), namespace("a", permitted, ".*/x"), withRole("a/1", "/x"), withRole("a/2", "admin"), withRole("b/1", "x")},
			[]string{usual, "through " + base + "server"}},
		{"a role that slips past ungrouped anchors is kept",
			[]string{agent, server("v4.2", withBase), namespace("a", permitted, ".*/x|.*/z"), withRole("a/1", "x-admin")},
			[]string{usual, "annotate a (?:.*/x|.*/z|" + base + "x-admin)"}},
		{"version 3 matches the name",
			[]string{agent, server("v3.6", withBase), namespace("a", permitted, "^team"), withRole("a/1", "team.x"), withRole("a/2", "admin")},
			[]string{usual, "annotate a (?:^team|" + base + `team\.x)`}},
		{"an unknown account is never written into an expression",
			[]string{agent, server("v4.2", "--role-base-arn-autodetect", "--disable-strict-namespace-regexp"), namespace("a", permitted, "team"),
				object("Pod", "a/1", "annotations: {iam.amazonaws.com/role: team-x, iam.amazonaws.com/session-name: s}", "serviceAccountName: api")},
			[]string{usual, "rule a api -> assume-role team-x", "differs a/1: its role comes from a rule..."}},
		{"the server keeps the node's role, and an impostor does not get it",
			[]string{agent, object("Pod", "kube-system/server", "", "serviceAccountName: server, "+running("kiam:v4.2", "server")),
				object("Pod", "a/impostor", "", running("kiam:v4.2", "server"))},
			[]string{usual, "rule kube-system server -> node"}},
	})
}

func TestKiamsRoutesBecomeAllowPaths(t *testing.T) {
	for routes, want := range map[string][]string{
		"^$":                  nil,
		"user-data|/pkcs7$":   {"/latest/dynamic/instance-identity/pkcs7", "user-data"},
		"^/latest/meta-data/": {"public-keys", "tags", "unlisted"},
	} {
		var got []string
		for _, rule := range mustPlan(t, daemonSet("kiam", "agent", "--allow-route-regexp="+routes)).Values.Policy.Rules {
			got = rule.AllowPaths
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", routes, got, want)
		}
	}
}

func TestAADPodIdentity(t *testing.T) {
	const usual = "sources [aad-pod-identity] tokenless false"
	nmi := func(args ...string) string { return daemonSet("oss/azure/aad-pod-identity/nmi:v1.8.17", args...) }
	bind := func(name, selector, metadata, spec string) string {
		return object("AzureIdentity", name, metadata, spec) + "\n" +
			object("AzureIdentityBinding", name, "", fmt.Sprintf("azureIdentity: %s, selector: %q", name[2:], selector))
	}
	labelled := func(name, labels string) string { return object("Pod", name, "labels: {"+labels+"}", "") }
	web, identityA, identityB := labelled("a/web", "aadpodidbinding: web"), "clientID: "+guidA, "clientID: "+guidB
	exception := object("AzurePodIdentityException", "k/aks", "", "podLabels: {managedby: aks, app: mic}")
	runPlanCases(t, []planCase{
		{"bindings in the pod's namespace need nothing",
			[]string{nmi(), bind("a/one", "web", "", identityA), bind("a/two", "web", "", identityB), web},
			[]string{usual}},
		{"a binding in another namespace becomes a rule",
			[]string{nmi(), bind("a/one", "web", "", identityA), bind("b/two", "web", "", identityB), web},
			[]string{usual, "rule a aadpodidbinding=web -> managed-identity " + guidA + " managed-identity " + guidB}},
		{"forceNamespaced confines bindings", []string{nmi("--forceNamespaced"), bind("b/one", "web", "", identityA), web}, []string{usual}},
		{"managed mode confines them", []string{nmi("--operation-mode=managed"), bind("b/one", "web", "", identityA), web}, []string{usual}},
		{"an identity confines itself",
			[]string{nmi(), bind("b/one", "web", "annotations: {aadpodidentity.k8s.io/Behavior: namespaced}", identityA), web},
			[]string{usual}},
		{"each label of an exception is a rule, in any case",
			[]string{nmi(), exception, labelled("k/addon", "managedby: AKS"), labelled("a/other", "managedby: aks")},
			[]string{usual, "rule k app=mic -> node", "rule k managedby in (AKS,aks) -> node"}},
		{"an excepted pod loses the identities of other rules",
			[]string{nmi(), exception, labelled("k/addon", "app: mic"), bind("b/one", "web", "", identityA), web},
			[]string{usual, "rule k app=mic -> node", "rule k managedby=aks -> node", "rule a aadpodidbinding=web...", "differs k/addon: via: node excludes..."}},
		{"MIC keeps the node's identity",
			[]string{nmi(), object("Pod", "kube-system/mic", "", "serviceAccountName: mic, "+running("mic:v1.8.17"))},
			[]string{usual, "rule kube-system mic -> node"}},
		{"a service principal is listed with its replacement",
			[]string{nmi(), bind("a/one", "web", "", "type: 1, "+identityA), web},
			[]string{usual, `differs a/web: AzureIdentity "one" is of type 1, and only managed identities (type 0) are served; give the service principal a federated credential...`}},
		{"a volume that uses /host/token is listed",
			[]string{nmi(), bind("a/one", "web", "", identityA), object("Pod", "a/web", "labels: {aadpodidbinding: web}", `volumes: [{flexVolume: {options: {usepodidentity: "true"}}}]`)},
			[]string{usual, "differs a/web: its Key Vault volume..."}},
		{"an old NMI needs no header", []string{daemonSet("nmi:v1.7.5")}, []string{"sources [aad-pod-identity] tokenless true"}},
	})
}

func TestJobsWithNoPodKeepTheirRoles(t *testing.T) {
	job := func(name, role, spec, status string) string {
		return fmt.Sprintf("- {kind: Job, metadata: {namespace: %s, name: j}, status: {%s}, spec: {%s template: {metadata: {annotations: {iam.amazonaws.com/role: %s}}}}}", name, status, spec, role)
	}
	runPlanCases(t, []planCase{{"suspended, finished and malformed",
		[]string{daemonSet("kube2iam", "--base-role-arn="+base), job("a", "x", "suspend: true,", ""),
			job("b", "z", "", `conditions: [{type: Complete, status: "True"}]`), job("c", "x y", "suspend: true,", "")},
		[]string{"sources [kube2iam] tokenless true", `annotate a ["x"]`, `annotate b ["z"]`, "differs c/job/j..."}}})
}

func TestSecretProviderClassesThatUseAnAttachedIdentityAreListed(t *testing.T) {
	class := func(name, provider, parameters string) string {
		return object("SecretProviderClass", name, "", "provider: "+provider+", parameters: {"+parameters+"}")
	}
	classes := []string{
		class("a/assigned", "azure", `useVMManagedIdentity: " True ", userAssignedIdentityID: `+guidA),
		class("a/system", "azure", `useVMManagedIdentity: "1"`),
		class("a/pod", "azure", `usePodIdentity: "true"`),
		class("a/federated", "azure", `useVMManagedIdentity: "false", clientID: `+guidB),
		class("a/vault", "vault", `useVMManagedIdentity: "true"`),
	}
	text, err := mustPlan(t, append(classes, daemonSet("nmi:v1.8.17"))...).Text()
	want := "#   a/assigned: useVMManagedIdentity, with " + guidA + `
#   a/system: useVMManagedIdentity, with the node's default identity
#   a/pod: usePodIdentity, with the pod's identity, from /host/token, which is not served
#
`
	if err != nil || !strings.Contains(string(text), "):\n"+want) {
		t.Errorf("%v:\n%s", err, text)
	}
	if text, err := mustPlan(t, classes...).Text(); err != nil || !strings.Contains(string(text), want) {
		t.Errorf("with no old tool: %v:\n%s", err, text)
	}
}
