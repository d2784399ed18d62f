package main

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	sidecarClient = "--azure-client-id=11111111-2222-3333-4444-555555555555"
	sidecarRole   = "--aws-role=arn:aws:iam::111122223333:role/payments"
)

var errWouldServe = errors.New("the settings were accepted")

// runSidecar stops at the provider, so that nothing listens and nothing is called.
func runSidecar(ctx context.Context, args ...string) (stdout string, settings providers.Config, err error) {
	stop := func(cfg providers.Config) (providers.Provider, error) {
		settings = cfg
		return nil, errWouldServe
	}
	var out bytes.Buffer
	clouds := allClouds()
	for i := range clouds {
		clouds[i].New = stop
	}
	cmd := newSidecarCommand(clouds)
	tidyFlags(cmd)
	cmd.SilenceUsage = true
	cmd.SetArgs(append([]string{}, args...)) // with nil, cobra would read the test's own arguments
	cmd.SetOut(&out)
	cmd.SetErr(&bytes.Buffer{})
	err = cmd.ExecuteContext(ctx)
	return out.String(), settings, err
}

func sidecarFile(t *testing.T, flag, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return "--" + flag + "=" + path
}

func TestASidecarThatCouldNotServeSaysWhyAtItsStart(t *testing.T) {
	t.Setenv("AWS_REGION", "")
	token := sidecarFile(t, "token-file", "a.b.c\n")
	rule := func(keys string) string {
		return sidecarFile(t, "policy", "version: 1\nrules: [{name: pod, "+keys+"}]")
	}
	for _, test := range []struct {
		says string
		args []string
	}{
		{"not on loopback", []string{sidecarClient, "--listen=:8169"}},
		{"not on loopback", []string{sidecarClient, "--listen=[::]:8169"}},
		{"not on loopback", []string{sidecarClient, "--listen=192.0.2.1:8169", "--print-env"}},
		{"has no port", []string{sidecarClient, "--listen=127.0.0.1:0"}},
		{"no identity is given", nil},
		{"--provider is enough", []string{"--print-env"}},
		{"is not a region", []string{"--provider=aws", "--aws-region=$(x)", "--print-env"}},
		{"set --provider", []string{sidecarClient, sidecarRole}},
		{"on another cloud", []string{sidecarClient, "--provider=aws"}},
		{"GUID", []string{"--azure-client-id=worker"}},
		{"--azure-tenant-id", []string{sidecarClient, token}},
		{"only one of", []string{sidecarClient, token, "--azure-client-secret-file=x"}},
		{"--aws-region", []string{sidecarRole, token}},
		{"its whole ARN", []string{"--aws-role=payments", "--aws-region=eu-west-1", token}},
		{"web-identity needs --token-file", []string{sidecarRole, "--aws-region=eu-west-1", "--azure-client-secret-file=x"}},
		{"no such file", []string{sidecarRole, "--aws-region=eu-west-1", token + ".missing"}},
		{"JSON Web Token", []string{sidecarRole, "--aws-region=eu-west-1", sidecarFile(t, "token-file", "a password")}},
		{"over the limit", []string{sidecarRole, "--aws-region=eu-west-1", sidecarFile(t, "token-file", strings.Repeat("a", 1<<17))}},
		{"the platform's metadata service", []string{sidecarRole, "--upstream=http://127.0.0.1:8169"}},
		{"is negative", []string{sidecarRole, "--shutdown-delay=-1s"}},
		{"in one place", []string{sidecarRole, rule("match: {cidrs: [127.0.0.1]}, aws: {role: x}")}},
		{"cidrs: [127.0.0.1]", []string{"--provider=aws", rule("match: {namespaces: [shop]}, aws: {role: x}")}},
		{"give --upstream", []string{token, "--aws-region=eu-west-1", rule("match: {cidrs: [127.0.0.1]}, aws: {role: x}")}},
	} {
		if _, _, err := runSidecar(t.Context(), test.args...); err == nil || !strings.Contains(err.Error(), test.says) {
			t.Errorf("%q: got %v, want %q", test.args, err, test.says)
		}
	}
}

func TestAFileOfCredentialsTurnsTheMetadataServiceOffUnlessItIsNamed(t *testing.T) {
	t.Setenv("AWS_REGION", "eu-north-1")
	token := sidecarFile(t, "token-file", "\ufeffa.b.c\r\n")
	_, settings, err := runSidecar(t.Context(), sidecarRole, token)
	if !errors.Is(err, errWouldServe) || settings.Upstream != nil || settings.AWS.Region != "eu-north-1" {
		t.Fatalf("got %v, with the upstream %v and the region %q", err, settings.Upstream, settings.AWS.Region)
	}
	if got, err := settings.Tokens.Token(t.Context(), "", "", "", 0); got != "a.b.c" {
		t.Errorf("the token is %q, %v", got, err)
	}
	for _, args := range [][]string{{sidecarRole}, {sidecarRole, token, "--upstream=http://192.0.2.1"}} {
		if _, settings, err := runSidecar(t.Context(), args...); !errors.Is(err, errWouldServe) || settings.Upstream == nil {
			t.Errorf("%q: got %v, with the upstream %v", args, err, settings.Upstream)
		}
	}
}

func TestPrintEnvNeedsNoSecretAndFollowsTheAddress(t *testing.T) {
	for want, args := range map[string][]string{
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=http://127.0.0.1:8169\n":                                              {"--provider=aws"},
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=http://[::1]:9\nAWS_REGION=eu-west-1\nAWS_DEFAULT_REGION=eu-west-1\n": {sidecarRole, "--aws-region=eu-west-1", "--listen=[::1]:9"},
		"IDENTITY_ENDPOINT=http://127.0.0.1:9/msi/token\nIDENTITY_HEADER=imds-proxy\nAZURE_POD_IDENTITY_AUTHORITY_HOST=http://127.0.0.1:9\n": {
			sidecarClient, "--azure-client-secret-file=/missing", "--listen=localhost:9",
		},
	} {
		if got, _, err := runSidecar(t.Context(), append(args, "--print-env")...); got != want || err != nil {
			t.Errorf("%q: got %q, %v; want %q", args, got, err, want)
		}
	}
}

func TestWaitFailsWhenNoSidecarComes(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if _, _, err := runSidecar(ended, "--wait"); err == nil || !strings.Contains(err.Error(), "no sidecar listens on 127.0.0.1:8169") {
		t.Errorf("got %v", err)
	}
}
