package gcp

import (
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestARefusalGivesTheCommandThatWouldMendTheTrust(t *testing.T) {
	const update = "providers update-oidc " + emulator.GoogleProvider
	minting := func(namespace, audience string, lifetime time.Duration) func(*providers.Config, *emulator.GoogleConfig) {
		return func(cfg *providers.Config, _ *emulator.GoogleConfig) {
			token := cfg.Tokens.(providertest.IssuerTokens).Issuer.Token(namespace, "api", audience, lifetime)
			cfg.Tokens = providertest.TokenFunc(func(string, string, string) (string, error) { return token, nil })
		}
	}
	for name, c := range map[string]struct {
		change func(*providers.Config, *emulator.GoogleConfig)
		fix    string
	}{
		"no binding": {
			func(_ *providers.Config, g *emulator.GoogleConfig) { g.Accounts = nil },
			"gcloud iam service-accounts add-iam-policy-binding " + email + " --project example-project --role roles/iam.workloadIdentityUser --member " + emulator.GooglePrincipal(emulator.Subject("shop", "api")),
		},
		"no provider": {
			func(cfg *providers.Config, _ *emulator.GoogleConfig) { cfg.GCP.WorkloadIdentityProvider += "-2" },
			"providers create-oidc " + emulator.GoogleProvider + "-2 --issuer-uri " + issuerURL,
		},
		"another issuer": {
			func(_ *providers.Config, g *emulator.GoogleConfig) { g.Cluster.Issuer = "https://old.example.com" },
			"cluster's issuer: " + poolsCommand + " " + update + " --issuer-uri " + issuerURL,
		},
		"an old key": {
			func(_ *providers.Config, g *emulator.GoogleConfig) {
				g.Cluster = emulator.NewIssuer(issuerURL).Cluster()
			},
			"--jwk-json-path jwks.json",
		},
		"a condition": {
			func(_ *providers.Config, g *emulator.GoogleConfig) { g.Condition = func(string) bool { return false } },
			`' || assertion.sub == "system:serviceaccount:shop:api"'`,
		},
		"another audience": {minting("shop", "it's mine", time.Hour), update + ` --allowed-audiences 'it'\''s mine'`},
		"a long subject":   {minting(strings.Repeat("n", 102), emulator.GoogleAudience, time.Hour), "at most 127 bytes, and this has 128"},
		"an expired token": {minting("shop", emulator.GoogleAudience, -time.Hour), "clock"},
		"a static caller":  {func(cfg *providers.Config, _ *emulator.GoogleConfig) { cfg.Tokens = nil }, "--token-file"},
	} {
		inFakeTime(t, name, c.change, func(r rig) {
			got := r.get(impersonating("etl"), own+"/token")
			if got.Status != 403 || got.Refusal.Reason != providers.ReasonCredentialRefused || !strings.Contains(got.Refusal.Fix, c.fix) {
				r.Errorf("got %d %s\nwant the fix %s", got.Status, got.Body, c.fix)
			}
		})
	}
}

func TestEveryWrongSettingIsNamedAtOnce(t *testing.T) {
	_, err := Cloud().New(providers.Config{GCP: providers.GCPConfig{
		WorkloadIdentityProvider: strings.Replace(emulator.GoogleProvider, emulator.GoogleProjectNumber, "shop", 1), ProjectID: "My Project",
		STSEndpoint: &url.URL{Scheme: "https", Host: "sts.invalid", Path: "/v1/token"}, IAMEndpoint: &url.URL{Scheme: "ftp", Host: "iam.invalid"},
	}})
	for _, want := range []string{"project's number", "--gcp-project-id", "--gcp-sts-endpoint", "--gcp-iam-endpoint"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, which does not say %q", err, want)
		}
	}
}
