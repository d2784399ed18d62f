package policy

import (
	"regexp"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/providers"
)

// withFallback would show a refusal that fell through, as "node".
var withFallback = file("name: rest, match: {namespaces: '*'}, fallback: true, aws: {via: node}, azure: {via: node}")

func annotated(onPod, onItsServiceAccount, onNamespace pairs) Caller {
	c := pod("shop", "api", nil)
	c.Pod.Annotations, c.Pod.ServiceAccountAnnotations, c.Pod.NamespaceAnnotations = onPod, onItsServiceAccount, onNamespace
	return c
}

func bound(label string, bindings ...AzureBinding) Caller {
	c := pod("shop", "api", pairs{LabelBinding: label})
	c.Pod.AzureBindings = bindings
	return c
}

func only(env Env, sources Sources) Env {
	env.Sources = sources
	return env
}

func TestAnnotations(t *testing.T) {
	role := func(name string) pairs { return pairs{AnnotationRole: name} }
	globs := func(list string) pairs { return pairs{AnnotationAllowedRoles: list} }
	permitted := func(expression string) pairs { return pairs{AnnotationPermitted: expression} }
	irsa, clientID, anyRole := pairs{annotationRoleARN: base + "irsa"}, pairs{annotationClientID: strings.ToUpper(guidA)}, globs(`["*"]`)
	const foreign = "arn:aws:iam::444455556666:role/r"
	first, second := AzureBinding{Name: "a", ClientID: guidA}, AzureBinding{Name: "b", ClientID: guidB}
	principal := AzureBinding{Name: "p", Type: 1, ClientID: guidA}

	p := mustParse(t, withFallback)
	for _, c := range []struct {
		name       string
		env        Env
		caller     Caller
		want, says string
	}{
		{"no annotation gets the fallback", onAWS, annotated(nil, nil, anyRole), "node", ""},
		{"the other cloud's are ignored", onAzure, annotated(role("r"), irsa, anyRole), "node", ""},
		{"none turns them off", only(onAWS, 0), annotated(role("r"), irsa, anyRole), "node", ""},

		{"IRSA is served by web identity", onAWS, annotated(nil, irsa, nil), "web-identity irsa", ""},
		{"IRSA comes before kube2iam", onAWS, annotated(role("r"), irsa, anyRole), "web-identity irsa", ""},
		{"IRSA takes a bare name", onAWS, annotated(nil, pairs{annotationRoleARN: "r\n"}, nil), "web-identity r", ""},
		{"a cut IRSA role is final", onAWS, annotated(role("r"), pairs{annotationRoleARN: "arn:aws:iam::1"}, anyRole), "bad_annotation", annotationRoleARN},
		{"an empty IRSA role is not the fallback", onAWS, annotated(nil, pairs{annotationRoleARN: ""}, nil), "bad_annotation", "is empty"},
		{"skip-containers withholds IRSA", onAWS, annotated(pairs{annotationSkipAWS: "side"}, irsa, nil), "no_identity", "remove " + annotationSkipAWS},
		{"skip-containers leaves the pod's own role", onAWS, annotated(pairs{annotationSkipAWS: "side", AnnotationRole: "r"}, irsa, anyRole), "assume-role r", ""},

		{"workload identity is federated", onAzure, annotated(nil, clientID, nil), "federated " + guidA, ""},
		{"workload identity names its tenant", onAzure, annotated(nil, pairs{annotationClientID: guidA, annotationTenantID: guidB}, nil), "federated " + guidA + " " + guidB, ""},
		{"a tenant cannot bend a URL", onAzure, annotated(nil, pairs{annotationClientID: guidA, annotationTenantID: "../x?y"}, nil), "bad_annotation", annotationTenantID},
		{"skip-containers withholds federation", onAzure, annotated(pairs{annotationSkipAzure: "side"}, clientID, nil), "no_identity", annotationSkipAzure},

		{"a role needs consent", onAWS, annotated(role("r"), nil, nil), "no_consent", `kubectl annotate namespace shop iam.amazonaws.com/allowed-roles='["` + base + `r"]'`},
		{"consent for kiam alone is kiam's", only(onAWS, Kiam), annotated(role("r"), nil, anyRole), "no_consent", AnnotationPermitted + "='" + base + "r'"},
		{"a glob crosses slashes", onAWS, annotated(role("team/a/r"), nil, globs(`["x","team/*"]`)), "assume-role team/a/r", ""},
		{"a path may have more than a name", onAWS, annotated(role("team:a/b~c/r"), nil, anyRole), "assume-role team:a/b~c/r", ""},
		{"a bare glob fits a whole ARN", onAWS, annotated(role(base+"r"), nil, globs(`["r"]`)), "assume-role r", ""},
		{"a bare glob stays in the base ARN", onAWS, annotated(role(foreign), nil, anyRole), "no_consent", `add "` + foreign + `"`},
		{"a whole glob crosses accounts", onAWS, annotated(role(foreign), nil, globs(`["arn:*"]`)), "assume-role " + foreign, ""},
		{"a glob is anchored and keeps case", onAWS, annotated(role("reports"), nil, globs(`["report","eports","Reports"]`)), "no_consent", `allows only ["report", `},
		{"a dot segment cannot leave a path", onAWS, annotated(role("team/../admin"), nil, globs(`["team/*"]`)), "bad_annotation", AnnotationRole},
		{"globs that are not JSON allow nothing", onAWS, annotated(role("r"), nil, globs("[r]")), "bad_annotation", "JSON list"},
		{"globs wait for the base ARN", Env{Cloud: providers.AWS, Sources: Kube2iam}, annotated(role(foreign), nil, anyRole), "not_ready", ""},
		{"an empty role is not the fallback", onAWS, annotated(role(""), nil, anyRole), "bad_annotation", ""},
		{"a cut value is malformed", onAWS, annotated(role("r"+strings.Repeat(" ", maxAnnotation)), nil, anyRole), "bad_annotation", "16 KiB"},
		{"an external id is passed on", onAWS, annotated(pairs{AnnotationRole: "r", AnnotationExternalID: "id:1"}, nil, anyRole), "assume-role r id:1", ""},
		{"a bad external id is not shown", onAWS, annotated(pairs{AnnotationRole: "r", AnnotationExternalID: "a&b"}, nil, anyRole), "bad_annotation", "the value is not"},

		{"kiam drops a leading slash", onAWS, annotated(role("/team/r"), nil, permitted(".*")), "assume-role team/r", ""},
		{"kiam matches the whole ARN", onAWS, annotated(role("r"), nil, permitted("r")), "no_consent", "add |" + base + "r"},
		{"anchors hold for each alternative", onAWS, annotated(role("a-admin"), nil, permitted(base+"a|"+base+"b")), "no_consent", ""},
		{"brackets cannot undo the anchors", onAWS, annotated(role("a-admin"), nil, permitted(base+"a)|(b")), "bad_annotation", "not a regular expression"},
		{"an empty expression allows nothing", onAWS, annotated(role("r"), nil, permitted("")), "no_consent", ""},
		{"a cut expression is malformed", onAWS, annotated(role("r"), nil, permitted(".*|"+strings.Repeat("x", maxAnnotation))), "bad_annotation", "16 KiB"},
		{"a costly expression is not compiled", onAWS, annotated(role("r"), nil, permitted(strings.Repeat(".{0,1000}", 1500))), "bad_annotation", "limit of"},
		{"Unicode classes are not compiled", onAWS, annotated(role("r"), nil, permitted(strings.Repeat(`\pL`, 5000))), "bad_annotation", "Unicode"},
		{"a long list of roles is compiled", onAWS, annotated(role("r"), nil, permitted(strings.Repeat(".*/some-role-name|", 900)+".*/r")), "assume-role r", ""},
		{"globs must agree too", onAWS, annotated(role("r"), nil, pairs{AnnotationPermitted: ".*", AnnotationAllowedRoles: "[]"}), "no_consent", AnnotationAllowedRoles},
		{"the expression must agree too", onAWS, annotated(role("r"), nil, pairs{AnnotationPermitted: "x", AnnotationAllowedRoles: `["*"]`}), "no_consent", AnnotationPermitted},
		{"kiam names the session", onAWS, annotated(pairs{AnnotationRole: "r", AnnotationSessionName: "a b&c"}, nil, anyRole), "assume-role r kiam-a-b-c", ""},

		{"several bindings are all served", onAzure, bound("web", first, second, first), "managed-identity " + guidA + " managed-identity " + guidB, ""},
		{"bindings are off by default", only(onAzure, DefaultSources), bound("web", first), "node", ""},
		{"an empty label selects no binding", onAzure, bound("", first), "node", ""},
		{"a binding must be in the namespace", onAzure, bound("web"), "no_consent", `podLabels: "aadpodidbinding=web"`},
		{"a service principal is not served", onAzure, bound("web", principal), "bad_annotation", "federated credential"},
		{"a bad binding spares the good one", onAzure, bound("web", principal, second), "managed-identity " + guidB, ""},
		{"a missing identity is named", onAzure, bound("web", AzureBinding{Name: "a", Identity: "gone", Missing: true}), "bad_annotation", `"gone"`},
		{"an identity needs a client id", onAzure, bound("web", AzureBinding{Name: "a"}), "bad_annotation", "clientID"},
		{"a resource id cannot carry a command", onAzure, bound("web", AzureBinding{ClientID: guidA, ResourceID: "/x; reboot"}), "bad_annotation", "resourceID"},
	} {
		t.Run(c.name, func(t *testing.T) {
			decision := p.Decide(c.caller, c.env)
			if got := outcome(decision); got != c.want {
				t.Fatalf("got %q, want %q (%+v)", got, c.want, decision.Grant.NoIdentity)
			}
			if c.says != "" && !strings.Contains(decision.Grant.NoIdentity.Error(), c.says) {
				t.Errorf("the refusal lacks %q: %v", c.says, decision.Grant.NoIdentity)
			}
		})
	}
}

func TestARuleComesBeforeAnnotations(t *testing.T) {
	caller := annotated(nil, pairs{annotationRoleARN: "irsa"}, nil)
	for keys, want := range map[string]string{
		"aws: {role: r}":        "assume-role r",
		"deny: true":            "denied",
		"allowPaths: user-data": "web-identity irsa",
		"azure: {via: node}":    "web-identity irsa",
	} {
		if got := outcome(mustParse(t, file("name: a, match: {namespaces: shop}, "+keys)).Decide(caller, onAWS)); got != want {
			t.Errorf("with %s: got %q, want %q", keys, got, want)
		}
	}
}

func TestASourceThatIsOffIsNamedInTheRefusal(t *testing.T) {
	refusal := Empty().Decide(bound("web"), only(onAzure, DefaultSources)).Grant.NoIdentity
	if !strings.Contains(refusal.Message, "--annotations lacks aad-pod-identity") {
		t.Error(refusal)
	}
}

func FuzzAnnotations(f *testing.F) {
	keys := []string{
		AnnotationRole, AnnotationExternalID, AnnotationSessionName, AnnotationAllowedRoles, AnnotationPermitted,
		annotationRoleARN, annotationClientID, annotationTenantID, LabelBinding,
	}
	for i := range keys {
		for _, value := range []string{
			"r", guidA, `["*"]`, "\x1b[2J\r\nX: y", "r'; reboot; '$(id)", "r&RoleArn=admin", "\xff\u202e", "(\x00",
			`["\u001b` + strings.Repeat("*a", 200) + `"]`, strings.Repeat("\x01", maxAnnotation+1),
		} {
			f.Add(uint8(i), value)
		}
	}
	safe := regexp.MustCompile(`^[\w+=,.@:/~%^#-]+$`)
	p := mustParse(f, withFallback)
	f.Fuzz(func(t *testing.T, which uint8, value string) {
		key := keys[int(which)%len(keys)]
		all := pairs{AnnotationRole: "r", AnnotationAllowedRoles: `["*"]`, annotationClientID: guidA, key: value}
		caller := annotated(all, all, all)
		if key == LabelBinding {
			caller = bound("web", AzureBinding{Name: value, Identity: value, ClientID: value}, AzureBinding{Name: value, ClientID: guidA, ResourceID: value})
			caller.Pod.Annotations = all
		}
		for _, env := range []Env{onAWS, onAzure} {
			decision := p.Decide(caller, env)
			requirePlainText(t, decision.Source)
			for word := range strings.FieldsSeq(outcome(decision)) {
				if !safe.MatchString(word) || strings.HasPrefix(decision.Source, "fallback") {
					t.Errorf("granted %q by %s", outcome(decision), decision.Source)
				}
			}
			if refusal := decision.Grant.NoIdentity; refusal != nil {
				requirePlainText(t, refusal.Error())
				if decision.Grant.AWS != nil || decision.Grant.Azure != nil || len(refusal.Error()) > 10_000 {
					t.Errorf("refused in %d bytes, with %q", len(refusal.Error()), outcome(decision))
				}
			}
		}
	})
}
