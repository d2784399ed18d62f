package providers_test

import (
	"encoding/json"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/azure"
)

func federatedAzure() emulated {
	cloud := emulatedAzure(providers.ViaFederated)
	cloud.Config.Federated, cloud.Config.Upstream, cloud.RequiredFlag = true, nil, "--azure-tenant-id"
	return cloud
}

func emulatedAzure(via providers.Via) emulated {
	const (
		vault      = "https://vault.azure.net"
		vaultToken = "/metadata/identity/oauth2/token?api-version=2018-02-01&resource=" + vault
	)
	issuer, imds := emulator.NewIssuer(issuerURL), emulator.NewAzure(emulator.AzureConfig{Lifetime: time.Hour})
	entra := emulator.NewEntra(emulator.EntraConfig{Cluster: issuer.Cluster(), Lifetime: time.Hour})
	var names sync.Map // by client id
	cloud := emulated{
		Config: providers.Config{
			Upstream:  providertest.Upstream(),
			Transport: &providertest.Network{Metadata: imds, Tokens: entra},
			Azure:     providers.AzureConfig{TenantID: emulator.AzureTenantID},
			Tokens:    providertest.Tokens(issuer),
		},
		Issuer: &imds.Service, CallPath: "/token",
		DependsOn: map[providers.Via][]string{providers.ViaManagedIdentity: {"upstream"}, providers.ViaFederated: {"tenant", "authority"}}[via],
		OtherSettings: map[string]func(*providers.Config){
			"tenant":    func(c *providers.Config) { c.Azure.TenantID = "other.example.com" },
			"authority": func(c *providers.Config) { c.Azure.AuthorityHost = &url.URL{Scheme: "https", Host: "entra.invalid"} },
			"upstream": func(c *providers.Config) {
				c.Federated, c.Upstream = false, &url.URL{Scheme: "http", Host: "other.invalid"}
			},
		},
		Unguarded: providertest.Request(http.MethodGet, vaultToken, ""),
		New:       azure.Cloud().New,
		Pod: func(name string) *providertest.Pod {
			identity := emulator.NewAzureIdentity(name)
			if _, known := names.Swap(identity.ClientID, name); !known {
				imds.Attach(identity)
				entra.PutApplication(emulator.Application{ClientID: identity.ClientID, Subjects: []string{emulator.Subject("shop", "api")}})
			}
			return providertest.NewPod(providers.Grant{Azure: []providers.AzureIdentity{{Via: via, ClientID: identity.ClientID, Resources: []string{vault}}}})
		},
		Ask: func(send func(*http.Request) providertest.Answer) providertest.Answer {
			return send(providertest.Request(http.MethodGet, vaultToken, "", "Metadata: true"))
		},
		Read: func(body []byte) (string, time.Time) {
			var fields map[string]string
			_ = json.Unmarshal(body, &fields)
			claims, _ := emulator.ParseClaims(fields["access_token"])
			name, _ := names.LoadOrStore(claims.ClientID, "")
			return name.(string), time.Unix(claims.Expires, 0)
		},
	}
	if via == providers.ViaFederated {
		cloud.Issuer, cloud.Exchanged = &entra.Service, true
	}
	return cloud
}
