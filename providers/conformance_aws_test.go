package providers_test

import (
	"encoding/json"
	"net/http"
	"net/url"
	"path"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/aws"
)

func federatedAWS() emulated {
	cloud := emulatedAWS(providers.ViaWebIdentity)
	cloud.Config.Federated, cloud.Config.Upstream, cloud.Config.AWS.Region = true, nil, emulator.AWSRegion
	cloud.RequiredFlag = "--aws-region"
	return cloud
}

func emulatedAWS(via providers.Via) emulated {
	const credentials = "/latest/meta-data/iam/security-credentials/"
	issuer, imds := emulator.NewIssuer(issuerURL), emulator.NewAWS(emulator.AWSConfig{})
	sts := emulator.NewSTS(emulator.STSConfig{Node: imds, Cluster: issuer.Cluster()})
	cfg := providers.Config{
		Upstream: providertest.Upstream(), Transport: &providertest.Network{Metadata: imds, Tokens: sts},
		TokenKey: []byte("0123456789abcdef0123456789abcdef"), Tokens: providertest.Tokens(issuer),
	}
	return emulated{
		Config: cfg, Issuer: &sts.Service, Exchanged: via == providers.ViaWebIdentity,
		DependsOn: map[providers.Via][]string{
			providers.ViaAssumeRole:  {"region", "STS", "intermediate role", "upstream"},
			providers.ViaWebIdentity: {"region", "STS", "audience"},
		}[via],
		OtherSettings: map[string]func(*providers.Config){
			"region":            func(c *providers.Config) { c.AWS.Region = "ap-south-1" },
			"STS":               func(c *providers.Config) { c.AWS.STSEndpoint = &url.URL{Scheme: "https", Host: "sts.invalid"} },
			"base ARN":          func(c *providers.Config) { c.AWS.BaseRoleARN = "arn:aws:iam::444455556666:role/" },
			"intermediate role": func(c *providers.Config) { c.AWS.IntermediateRole = "kiam-server" },
			"audience":          func(c *providers.Config) { c.AWS.TokenAudience = "other" },
			"cluster":           func(c *providers.Config) { c.AWS.ClusterARN = "arn:aws:eks:eu-west-1:111122223333:cluster/other" },
			"upstream":          func(c *providers.Config) { c.Upstream = &url.URL{Scheme: "https", Host: providertest.Upstream().Host} },
		},
		Unguarded: providertest.Request(http.MethodGet, credentials+"api", ""),
		New:       aws.Cloud().New,
		Pod: func(name string) *providertest.Pod {
			sts.PutRole(emulator.Role{ARN: name, Principals: []string{emulator.AWSNodeRole}, Subjects: []string{emulator.Subject("shop", "api")}})
			return providertest.NewPod(providers.Grant{AWS: &providers.AWSIdentity{Via: via, Role: imds.RoleARN(name)}})
		},
		Ask: func(send func(*http.Request) providertest.Answer) providertest.Answer {
			token := "X-Aws-Ec2-Metadata-Token: " + string(send(providertest.Request(http.MethodPut, "/latest/api/token", "", "X-Aws-Ec2-Metadata-Token-Ttl-Seconds: 60")).Body)
			listing := send(providertest.Request(http.MethodGet, credentials, "", token))
			if listing.Status != http.StatusOK {
				return listing
			}
			return send(providertest.Request(http.MethodGet, credentials+string(listing.Body), "", token))
		},
		Read: func(body []byte) (string, time.Time) {
			var document struct {
				AccessKeyID string
				Expiration  time.Time
			}
			_ = json.Unmarshal(body, &document)
			session, _ := sts.Session(document.AccessKeyID)
			return path.Base(session.RoleARN), document.Expiration
		},
	}
}
