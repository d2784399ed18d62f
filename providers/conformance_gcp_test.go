package providers_test

import (
	"encoding/json"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/gcp"
)

func emulatedGoogle(via providers.Via) emulated {
	const tokenPath = "/computeMetadata/v1/instance/service-accounts/default/token"
	issuer := emulator.NewIssuer(issuerURL)
	config := emulator.GoogleConfig{Cluster: issuer.Cluster()}
	if via == providers.ViaDirect {
		config.Condition = func(subject string) bool {
			return strings.HasPrefix(subject, emulator.Subject("shop", "")) && !strings.HasSuffix(subject, ":other")
		}
	}
	google := emulator.NewGoogle(config)
	cloud := emulated{
		Config: providers.Config{
			Federated: true, Tokens: providertest.Tokens(issuer), Transport: &providertest.Network{Tokens: google},
			GCP: providers.GCPConfig{WorkloadIdentityProvider: emulator.GoogleProvider, ProjectID: emulator.GoogleProjectID},
		},
		RequiredFlag: "--gcp-workload-identity-provider", Exchanged: true,
		Issuer: &google.Service, CallPath: ":generateAccessToken",
		DependsOn: map[providers.Via][]string{providers.ViaImpersonation: {"provider", "STS", "IAM"}, providers.ViaDirect: {"provider", "STS"}}[via],
		OtherSettings: map[string]func(*providers.Config){
			"provider": func(c *providers.Config) { c.GCP.WorkloadIdentityProvider += "-2" },
			"STS":      func(c *providers.Config) { c.GCP.STSEndpoint = &url.URL{Scheme: "https", Host: "sts.invalid"} },
			"IAM":      func(c *providers.Config) { c.GCP.IAMEndpoint = &url.URL{Scheme: "https", Host: "iam.invalid"} },
		},
		Unguarded: providertest.Request(http.MethodGet, tokenPath, ""),
		New:       gcp.Cloud().New,
		Pod: func(name string) *providertest.Pod {
			google.PutAccount(emulator.GoogleEmail(name), emulator.Subject("shop", "api"))
			return providertest.NewPod(providers.Grant{GCP: &providers.GCPIdentity{Via: via, ServiceAccount: emulator.GoogleEmail(name)}})
		},
		Ask: func(send func(*http.Request) providertest.Answer) providertest.Answer {
			return send(providertest.Request(http.MethodGet, tokenPath, "", "Metadata-Flavor: Google"))
		},
		Read: func(body []byte) (string, time.Time) {
			var reply struct {
				Token string `json:"access_token"`
			}
			_ = json.Unmarshal(body, &reply)
			token, _ := google.Token(reply.Token)
			name := strings.TrimPrefix(token.Holder, emulator.GooglePrincipal(emulator.Subject("shop", "")))
			return strings.TrimSuffix(name, emulator.GoogleEmail("")), token.Expires
		},
	}
	if via == providers.ViaDirect {
		cloud.CallPath = "/v1/token"
		cloud.Pod = func(name string) *providertest.Pod {
			pod := providertest.NewPod(providers.Grant{GCP: &providers.GCPIdentity{Via: via}})
			pod.Caller.ServiceAccount = name
			return pod
		}
	}
	return cloud
}
