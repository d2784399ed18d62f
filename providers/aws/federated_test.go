package aws

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/aws/smithy-go"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

func federate(s *setup) {
	s.config.Federated, s.config.Upstream, s.config.AWS.Region = true, nil, emulator.AWSRegion
}

var webIdentity = providers.AWSIdentity{Via: providers.ViaWebIdentity, Role: "api"}

func TestAFederatedAWSServesTheRegionAndTheDocumentOnlyBehindItsSwitch(t *testing.T) {
	for _, on := range []bool{false, true} {
		f := newFixture(t, federate, func(s *setup) { s.config.AWS.IdentityDocument = on })
		p := f.podAs(webIdentity)
		want(t, "region", p.read(metaData+"placement/region"), emulator.AWSRegion)
		want(t, "the CLI's zone", p.read(metaData+"placement/availability-zone/"), emulator.AWSRegion+"a")
		want(t, "owns the document", f.Owns(newRequest(http.MethodGet, latestPrefix+documentPath)), on)
		if on {
			want(t, "document", strings.Join(strings.Fields(p.read(latestPrefix+documentPath)), ""), `{"region":"`+emulator.AWSRegion+`"}`)
		}
		want(t, "calls to a metadata service", f.imds.Count(""), 0)
	}
}

func TestAFederatedAWSAnswersFluentBitsProbe(t *testing.T) {
	f := newFixture(t, federate)
	r := newRequest(http.MethodGet, "/", tokenHeader+": INVALID")
	want(t, "owned", f.Owns(r), true)
	want(t, "status", f.podAs(webIdentity).send(r).Status, http.StatusUnauthorized)
}

func TestAViaThatNeedsTheNodeNamesTheOneThatWorks(t *testing.T) {
	f := newFixture(t, federate)
	for _, p := range []*pod{f.podWithRole("api"), f.podAs(providers.AWSIdentity{Via: providers.ViaNode})} {
		wantRefusal(t, p.askForCredentials(), http.StatusForbidden, providers.ReasonCredentialRefused, "via: web-identity")
	}
}

func TestTheTokenAudienceIsTheOneShownToSTS(t *testing.T) {
	for audience, status := range map[string]int{"sts.example.com": http.StatusOK, "": http.StatusForbidden} {
		f := newFixture(t, federate, func(s *setup) { s.config.AWS.TokenAudience = audience })
		f.sts.PutRole(emulator.Role{ARN: "api", Subjects: []string{emulator.Subject("shop", "api")}, Audience: "sts.example.com"})
		a := f.podAs(webIdentity).askForCredentials()
		if want(t, "status", a.Status, status); status != http.StatusOK {
			wantRefusal(t, a, status, providers.ReasonCredentialRefused, "aws iam add-client-id-to-open-id-connect-provider --open-id-connect-provider-arn "+
				"arn:aws:iam::111122223333:oidc-provider/oidc.example.com/id/CLUSTER --client-id sts.amazonaws.com")
		}
	}
}

func TestAnUnknownIssuerGetsTheCommandThatRegistersIt(t *testing.T) {
	token := emulator.NewIssuer("https://other.example.com/it's").Token("shop", "api", stsAudience, time.Hour)
	f := newFixture(t, federate, func(s *setup) {
		s.config.Tokens = providertest.TokenFunc(func(_, _, _ string) (string, error) { return token, nil })
	})
	wantRefusal(t, f.podAs(webIdentity).askForCredentials(), http.StatusForbidden, providers.ReasonCredentialRefused,
		`aws iam create-open-id-connect-provider --url 'https://other.example.com/it'\''s' --client-id-list sts.amazonaws.com`)
}

// A real shell and jq run the command, against a script that stands for the CLI.
func TestTheTrustCommandAddsItsStatementAndKeepsTheOthers(t *testing.T) {
	for _, tool := range []string{"sh", "jq"} {
		if _, err := exec.LookPath(tool); err != nil && os.Getenv("CI") == "true" {
			t.Fatal(err)
		} else if err != nil {
			t.Skip(err)
		}
	}
	dir := t.TempDir()
	script := "#!/bin/sh\nif [ \"$2\" = get-role ]; then echo \"$POLICY\"; else printf '%s\\n' \"$4\" \"$6\"; fi\n"
	if err := os.WriteFile(filepath.Join(dir, "stand-in"), []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	claims := upstream.Assertion{Issuer: "https://oidc.example.com/a b", Subject: `it's "$(echo x)" \(1) ` + "`echo y`", Audience: stsAudience}
	_, command, _ := strings.Cut(webIdentityAdvice(session{Role: "arn:aws:iam::111122223333:role/team/api"}, claims, &smithy.GenericAPIError{Code: "AccessDenied"}), "aws iam ")
	command = strings.ReplaceAll("aws iam "+command, "aws iam ", "./stand-in iam ")
	for _, before := range []string{`{"Effect":"Deny"}`, `[{"Effect":"Deny"}]`} {
		shell := exec.Command("sh", "-c", command)
		shell.Dir, shell.Env = dir, append(os.Environ(), `POLICY={"Statement":`+before+`}`)
		out, err := shell.CombinedOutput()
		name, document, _ := strings.Cut(string(out), "\n")
		var policy struct{ Statement []statement }
		if err != nil || name != "api" || json.Unmarshal([]byte(document), &policy) != nil || len(policy.Statement) != 2 {
			t.Fatalf("%s\ngave %s (%v)", command, out, err)
		}
		want(t, "the statement that was there", policy.Statement[0].Effect, "Deny")
		want(t, "subject", policy.Statement[1].Condition["StringEquals"]["oidc.example.com/a b:sub"], claims.Subject)
	}
}
