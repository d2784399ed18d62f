package node

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/providers"
)

const entraAuthorityFile = "entra-ca.pem"

func (c *Cluster) startCloud(trusted emulator.Cluster) {
	c.t.Helper()
	c.AWS = emulator.NewAWS(emulator.AWSConfig{})
	c.STS = emulator.NewSTS(emulator.STSConfig{Node: c.AWS, Cluster: trusted})
	c.Azure = emulator.NewAzure(emulator.AzureConfig{})
	c.Entra = emulator.NewEntra(emulator.EntraConfig{Cluster: trusted})
	c.Google = emulator.NewGoogle(emulator.GoogleConfig{Cluster: trusted})

	c.lab.ServeMetadata(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if c.onAzure.Load() {
			c.Azure.ServeHTTP(w, r)
		} else {
			c.AWS.ServeHTTP(w, r)
		}
	}))
	c.Cloud.Serve(lab.GatewayIPv4+":80", c.STS)
	c.Cloud.Serve(lab.GoogleAddress, c.Google)
	c.Cloud.Serve(reportAddress, http.HandlerFunc(c.receiveReport))

	certificate, trust, err := emulator.NewCertificate(lab.GatewayIPv4)
	c.must(err, "make Entra's certificate")
	c.lab.WriteFile(entraAuthorityFile, string(trust))
	entra := &http.Server{Handler: c.Entra, TLSConfig: &tls.Config{Certificates: []tls.Certificate{certificate}}}
	listener := c.Cloud.Listen(lab.GatewayIPv4 + ":443")
	go func() { _ = entra.ServeTLS(listener, "", "") }()
	c.t.Cleanup(func() { entra.Close() })
}

// UseCloud puts a cloud's emulator at the metadata address until the test
// ends. An installed proxy follows at the next [Cluster.Install].
func (c *Cluster) UseCloud(cloud providers.CloudName) {
	before := c.onAzure.Swap(cloud == providers.Azure)
	c.t.Cleanup(func() { c.onAzure.Store(before) })
}

// TryRole asks for a pod's AWS credentials as an SDK does, and returns the name
// of the role that STS issued them for. A refusal's text is in the error.
func (c *Cluster) TryRole(pod *Pod) (string, error) {
	token, err := pod.ask(http.MethodPut, lab.TokenPath, lab.TokenTTL)
	if err != nil {
		return "", err
	}
	header := "X-aws-ec2-metadata-token: " + token
	listed, err := pod.ask(http.MethodGet, lab.RolesPath, header)
	if err != nil {
		return "", err
	}
	document, err := pod.ask(http.MethodGet, lab.RolesPath+listed, header)
	if err != nil {
		return "", err
	}
	var credentials struct{ AccessKeyID string }
	if err := json.Unmarshal([]byte(document), &credentials); err != nil {
		return "", err
	}
	return c.roleOfKey(credentials.AccessKeyID)
}

func (c *Cluster) roleOfKey(accessKeyID string) (string, error) {
	session, issued := c.STS.Session(accessKeyID)
	if !issued {
		return "", fmt.Errorf("STS never issued the key %q", accessKeyID)
	}
	return path.Base(session.RoleARN), nil
}

// RoleOf is [Cluster.TryRole] for a pod that must have a role.
func (c *Cluster) RoleOf(pod *Pod) string {
	c.t.Helper()
	role, err := c.TryRole(pod)
	c.must(err, "get the role of "+pod.Name)
	return role
}

// TryClientID asks for a pod's Azure token, with any selectors such as
// "client_id=...", and returns the client id in it.
func (c *Cluster) TryClientID(pod *Pod, selectors ...string) (string, error) {
	target := strings.Join(append([]string{lab.AzureTokenPath}, selectors...), "&")
	document, err := pod.ask(http.MethodGet, target, lab.AzureHeader)
	if err != nil {
		return "", err
	}
	var reply struct {
		Token string `json:"access_token"`
	}
	if err := json.Unmarshal([]byte(document), &reply); err != nil {
		return "", err
	}
	claims, err := emulator.ParseClaims(reply.Token)
	return claims.ClientID, err
}

// ClientIDOf is [Cluster.TryClientID] for a pod that must have an identity.
func (c *Cluster) ClientIDOf(pod *Pod, selectors ...string) string {
	c.t.Helper()
	id, err := c.TryClientID(pod, selectors...)
	c.must(err, "get the identity of "+pod.Name)
	return id
}
