package gcp

import (
	"encoding/json"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	header    = "Metadata-Flavor: Google"
	own       = accountsPath + "/default"
	issuerURL = "https://oidc.example.com/prod"
)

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
