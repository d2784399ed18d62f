package policy

import (
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/providers"
)

const atShop = "@shop.iam.gserviceaccount.com"

var onGCP = Env{Cloud: providers.GCP, Federated: true, Sources: GKE}

// onGoogle gives the identity, or the reason why there is none.
func onGoogle(d Decision) string {
	if refusal := d.Refusal; refusal != nil {
		return string(refusal.Reason)
	}
	if d.Grant.GCP == nil {
		return string(d.Grant.NoIdentity.Reason)
	}
	return string(d.Grant.GCP.Via) + " " + strings.Join(d.Identities, " ")
}

func TestAPodsIdentityOnGoogle(t *testing.T) {
	asks := func(email string) Caller { return annotated(nil, pairs{annotationGCPServiceAccount: email}, nil) }
	for _, c := range []struct {
		name, keys string
		caller     Caller
		want       string
	}{
		{"a rule's account", "gcp: {serviceAccount: ETL" + atShop + "}", pod("shop", "api", nil), "impersonation etl" + atShop},
		{"a template", `gcp: {serviceAccount: "K8s-${namespace}` + atShop + `"}`, pod("shop", "api", nil), "impersonation k8s-shop" + atShop},
		{"direct access is the pod's own", "gcp: {via: direct}", pod("shop", "api", nil), "direct system:serviceaccount:shop:api"},
		{"GKE's annotation", "deny: false", asks(" Etl" + atShop + "\n"), "impersonation etl" + atShop},
		{"unlike on GKE, no annotation is no identity", "deny: false", pod("shop", "api", nil), "no_identity"},
		{"a fallback gives GKE's default", "fallback: true, gcp: {via: direct}", asks("etl" + atShop), "impersonation etl" + atShop},
		{"an account's number could pass a cap", "deny: false", asks("112233445566778899001"), "bad_annotation"},
		{"an annotation cannot change the call's path", "deny: false", asks("etl" + atShop + ":signBlob?" + atShop), "bad_annotation"},
		{"an annotation is no template", "deny: false", asks("${namespace}" + atShop), "bad_annotation"},
		{"inside the cap", `mayClaim: {gcp: "${namespace}@*"}`, asks("shop" + atShop), "impersonation shop" + atShop},
		{"another namespace's account", `mayClaim: {gcp: "${namespace}@*"}`, asks("shop-b" + atShop), "no_consent"},
		{"a cap that leaves Google out", `mayClaim: {aws: "*"}`, asks("etl" + atShop), "no_consent"},
		{"direct in a cap allows no account", "mayClaim: {gcp: direct}", asks("etl" + atShop), "no_consent"},
	} {
		t.Run(c.name, func(t *testing.T) {
			text := file("name: a, match: {namespaces: shop}, " + c.keys)
			again := understood(t, mustParse(t, text))
			for _, text := range []string{text, again} {
				if got := onGoogle(mustParse(t, text).Decide(c.caller, onGCP)); got != c.want {
					t.Errorf("got %q, want %q, under\n%s", got, c.want, text)
				}
				if err := schemaCheck(t)(text); err != nil {
					t.Error(err)
				}
			}
		})
	}
	if d := Empty().Decide(asks("etl"+atShop), only(onGCP, DefaultSources)); d.Named {
		t.Errorf("GKE's annotation counts by default: %+v", d)
	}
}

func TestDirectAccessKeepsToItsNamespaceAndToACap(t *testing.T) {
	mustParse(t, file("name: a, match: {namespaceLabels: identity=managed}, gcp: {via: direct}"))
	if got := onGoogle(mustParse(t, file("name: a, match: {cidrs: 127.0.0.1}, gcp: {via: direct}")).Decide(host("127.0.0.1"), onGCP)); got != "direct direct" {
		t.Errorf("a sidecar gets %q", got)
	}
	for allowed, want := range map[string]string{"direct": "direct system:serviceaccount:shop:api", `"*` + atShop + `"`: "no_consent"} {
		p := fromFiles(t, pairs{
			"policy.yaml": file("include: team.yaml, namespaces: shop, mayClaim: {gcp: " + allowed + "}"),
			"team.yaml":   file("name: a, gcp: {via: direct}"),
		})
		if got := onGoogle(p.Decide(pod("shop", "api", nil), onGCP)); got != want {
			t.Errorf("under the cap %s: got %q, want %q", allowed, got, want)
		}
	}
}

func TestAWrongIdentityOnGoogleIsRefusedWithItsCause(t *testing.T) {
	for keys, want := range map[string]string{
		"gcp: {serviceAccount: etl}":                                            "not a service account's email",
		"gcp: {serviceAccount: me@example.com}":                                 "not a service account's email",
		"gcp: {via: impersonation}":                                             "names no serviceAccount",
		"gcp: {via: direct, serviceAccount: etl" + atShop + "}":                 "via: direct",
		`gcp: {serviceAccount: "${serviceAccount}` + atShop + `"}`:              "needs ${namespace}",
		`gcp: {serviceAccount: "${namespace}-${serviceAccount}` + atShop + `"}`: "the same name",
		`mayClaim: {gcp: "${namespace}-*` + atShop + `"}`:                       "the same name",
		`mayClaim: {gcp: ["${namespace}@*", "k8s-${namespace}@*"]}`:             "the same name",
	} {
		if _, err := Parse("policy.yaml", []byte(granting(keys))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", keys, err, want)
		}
	}
}

func TestAPolicysTestMayExpectDirect(t *testing.T) {
	p := mustParse(t, file("name: a, match: {namespaces: shop}, gcp: {via: direct}", "name: b, match: {namespaces: web}, gcp: {serviceAccount: web"+atShop+"}"))
	for namespace, passes := range map[string]bool{"shop": true, "web": false} {
		results, err := p.RunTests("-", strings.NewReader("tests: {pod: {namespace: "+namespace+"}, expect: {gcp: direct}}"), Settings{})
		if err != nil || (results.Passed == 1) != passes {
			t.Errorf("%s: %+v, %v", namespace, results, err)
		}
	}
}
