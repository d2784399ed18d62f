package gcp

import (
	"encoding/json"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/providertest"
)

const (
	header    = "Metadata-Flavor: Google"
	own       = accountsPath + "/default"
	issuerURL = "https://oidc.example.com/prod"
)

func TestConformance(t *testing.T) {
	for _, via := range []providers.Via{providers.ViaImpersonation, providers.ViaDirect} {
		t.Run(string(via), func(t *testing.T) {
			providertest.Conform(t, func(*testing.T) providertest.Cloud { return emulatedCloud(via) })
		})
	}
}

func settings(issuer *emulator.Issuer) providers.Config {
	return providers.Config{
		Federated: true, Tokens: providertest.Tokens(issuer),
		GCP: providers.GCPConfig{WorkloadIdentityProvider: emulator.GoogleProvider, ProjectID: emulator.GoogleProjectID},
	}
}

func impersonating(name string) *providertest.Pod {
	return providertest.NewPod(providers.Grant{GCP: &providers.GCPIdentity{Via: providers.ViaImpersonation, ServiceAccount: emulator.GoogleEmail(name)}})
}

func withDirectAccess() *providertest.Pod {
	return providertest.NewPod(providers.Grant{GCP: &providers.GCPIdentity{Via: providers.ViaDirect}})
}

func accessTokenIn(body []byte) string {
	var reply struct {
		Token string `json:"access_token"`
	}
	_ = json.Unmarshal(body, &reply)
	return reply.Token
}

func emulatedCloud(via providers.Via) providertest.Cloud {
	issuer := emulator.NewIssuer(issuerURL)
	config := emulator.GoogleConfig{Cluster: issuer.Cluster()}
	if via == providers.ViaDirect {
		config.Condition = func(subject string) bool {
			return strings.HasPrefix(subject, emulator.Subject("shop", "")) && !strings.HasSuffix(subject, ":other")
		}
	}
	google := emulator.NewGoogle(config)
	cloud := providertest.Cloud{
		Config: settings(issuer), RequiredFlag: "--gcp-workload-identity-provider", Exchanged: true,
		Issuer: &google.Service, CallPath: ":generateAccessToken",
		OtherSettings: map[string]func(*providers.Config){
			"provider": func(c *providers.Config) { c.GCP.WorkloadIdentityProvider += "-2" },
			"STS":      func(c *providers.Config) { c.GCP.STSEndpoint = &url.URL{Scheme: "https", Host: "sts.invalid"} },
			"IAM":      func(c *providers.Config) { c.GCP.IAMEndpoint = &url.URL{Scheme: "https", Host: "iam.invalid"} },
		},
		Unguarded: providertest.Request(http.MethodGet, own+"/token", ""),
		New: func(cfg providers.Config) (providers.Provider, error) {
			return newProvider(cfg, providertest.Client(google), providertest.Client(google))
		},
		Pod: func(name string) *providertest.Pod {
			google.PutAccount(emulator.GoogleEmail(name), emulator.Subject("shop", "api"))
			return impersonating(name)
		},
		Ask: func(send func(*http.Request) providertest.Answer) providertest.Answer {
			return send(providertest.Request(http.MethodGet, own+"/token", "", header))
		},
		Read: func(body []byte) (string, time.Time) {
			token, _ := google.Token(accessTokenIn(body))
			name := strings.TrimPrefix(token.Holder, emulator.GooglePrincipal(emulator.Subject("shop", "")))
			return strings.TrimSuffix(name, emulator.GoogleEmail("")), token.Expires
		},
	}
	if via == providers.ViaDirect {
		cloud.CallPath = "/v1/token"
		cloud.Pod = func(name string) *providertest.Pod {
			pod := withDirectAccess()
			pod.Caller.ServiceAccount = name
			return pod
		}
	}
	return cloud
}
