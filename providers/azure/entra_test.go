package azure

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestAFederatedTokenIsOnlyForItsServiceAccount(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod(federated(app))
		p.get(vaultToken, header).isOf(app.ClientID)
		if got := p.get(tokenFor+storage, header).claims().Audience; got != storage {
			t.Errorf("the audience is %q, want %q", got, storage)
		}
		otherAccount, otherNamespace := n.pod(federated(app)), n.pod(federated(app))
		otherAccount.Caller.ServiceAccount, otherNamespace.Caller.Namespace = "default", "ci"
		otherAccount.get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "AADSTS700213")
		otherNamespace.get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "AADSTS700213")
		wantCalls(t, &n.entra.Service, "openid-configuration", 1)
		wantCalls(t, &n.imds.Service, "identity", 0)
	})
}

func TestEachCloudHasItsOwnEntraAndTakesEitherAudience(t *testing.T) {
	t.Setenv("AZURE_AUTHORITY_HOST", "https://elsewhere.invalid")
	for _, cloud := range []struct{ environment, authority, audience string }{
		{"AzurePublicCloud", "https://login.microsoftonline.com", "api://AzureADTokenExchange"},
		{"AZUREUSGOVERNMENTCLOUD", "https://login.microsoftonline.us", "api://AzureADTokenExchange"},
		{"AzureUSGovernmentCloud", "https://login.microsoftonline.us", "api://AzureADTokenExchangeUSGov"},
		{"AzureChinaCloud", "https://login.chinacloudapi.cn", "api://AzureADTokenExchangeChina"},
	} {
		onNode(t, func(t *testing.T, n *node) {
			n.entra.PutApplication(emulator.Application{ClientID: app.ClientID, Subjects: []string{emulator.Subject("shop", "api")}, Audience: cloud.audience})
			n.pod(federated(app)).get(vaultToken, header).isOf(app.ClientID)
			want := providers.Node{Cloud: providers.Azure, Region: emulator.AzureLocation, Account: emulator.AzureSubscriptionID, CredentialService: cloud.authority}
			if got, err := n.Discover(t.Context()); got != want || err != nil {
				t.Errorf("discovered %+v, %v; want %+v", got, err, want)
			}
			if asked := n.openIDConfigs.Keys(); len(asked) != 1 || !strings.HasPrefix(asked[0], cloud.authority+"/") {
				t.Errorf("in %s the proxy asked %v", cloud.environment, asked)
			}
		}, func(s *setup) { s.machine.Environment = cloud.environment })
	}
}

func TestNoAssertionIsSentUntilTheCloudIsKnown(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.imds.Inject(emulator.Fault{Path: "instance", Status: http.StatusGone})
		if _, err := n.Discover(t.Context()); err == nil {
			t.Fatal("discovery succeeded")
		}
		n.pod(managed(web)).get(vaultToken, header).isOf(web.ClientID)
		n.pod(federated(app)).get(vaultToken, header).refused(http.StatusGone, providers.ReasonCredentialUnavailable, "410")
		n.imds.Heal()
		time.Sleep(time.Minute)
		n.pod(federated(app)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "--azure-authority-host")
		wantCalls(t, &n.entra.Service, "", 0)
	}, func(s *setup) { s.machine.Environment = "AzureStack" })
}

func TestFederationSaysWhatItLacks(t *testing.T) {
	for says, test := range map[string]struct {
		status int
		reason providers.Reason
		change func(*setup)
	}{
		"--azure-tenant-id":  {400, providers.ReasonCredentialRefused, func(s *setup) { s.config.Azure.TenantID = "" }},
		"no service account": {400, providers.ReasonCredentialRefused, func(s *setup) { s.config.Tokens = nil }},
		errAPIServer.Error(): {503, providers.ReasonCredentialUnavailable, func(s *setup) {
			s.config.Tokens = providertest.TokenFunc(func(_, _, _ string) (string, error) { return "", errAPIServer })
		}},
		"minting is off": {400, providers.ReasonCredentialRefused, func(s *setup) {
			s.config.Tokens = providertest.TokenFunc(func(_, _, _ string) (string, error) {
				return "", providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "minting is off")
			})
		}},
	} {
		onNode(t, func(t *testing.T, n *node) {
			n.pod(federated(app)).get(vaultToken, header).refused(test.status, test.reason, says)
			wantCalls(t, &n.entra.Service, "", 0)
		}, test.change)
	}
}

func TestATenantThatCouldChangeEntrasURLIsNotSent(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		identity := federated(app)
		for _, identity.TenantID = range []string{"a/../b", "..", "a?b", "a."} {
			n.pod(identity).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "neither a GUID")
		}
		wantCalls(t, &n.entra.Service, "", 0)
	})
}

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAClientSecretIsReadForEachCall(t *testing.T) {
	file := writeFile(t, filepath.Join(t.TempDir(), "secret"), "stale-secret")
	onNode(t, func(t *testing.T, n *node) {
		n.entra.PutApplication(emulator.Application{ClientID: app.ClientID, Secret: "fresh-secret"})
		p := n.pod(federated(app))
		p.get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "az ad app credential reset --append --id "+app.ClientID)
		writeFile(t, file, "\ufefffresh-secret\r\n")
		time.Sleep(time.Minute)
		p.get(vaultToken, header).isOf(app.ClientID)

		n.entra.Inject(emulator.Fault{Status: 401, Body: `{"error":"invalid_client","error_description":"not fresh-secret"}`})
		p.get(tokenFor+storage, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "not [redacted]")
		p.get(instancePath+version).refused(http.StatusNotFound, providers.ReasonForbiddenPath, "tokens only")
		n.pod(managed(web)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "no metadata service")
	}, func(s *setup) { s.config.Upstream, s.config.Tokens, s.config.Azure.ClientSecretFile = nil, nil, file })
}

func TestAClientCertificateSignsIn(t *testing.T) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		t.Fatal(err)
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, &key.PublicKey, key)
	if err != nil {
		t.Fatal(err)
	}
	file := writeFile(t, filepath.Join(t.TempDir(), "client.pem"), string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))+
		string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	onNode(t, func(_ *testing.T, n *node) {
		p := n.pod(federated(app))
		p.get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "register the certificate")
		n.entra.PutApplication(emulator.Application{ClientID: app.ClientID, Certificate: &x509.Certificate{PublicKey: &key.PublicKey}})
		time.Sleep(time.Minute)
		p.get(vaultToken, header).isOf(app.ClientID)
	}, func(s *setup) {
		s.config.Upstream, s.config.Tokens, s.config.Azure.ClientCertificateFile = nil, nil, file
	})
}

func TestBadSettingsStopTheStart(t *testing.T) {
	empty := writeFile(t, filepath.Join(t.TempDir(), "empty"), "\n")
	for says, config := range map[string]providers.AzureConfig{
		"must be https":     {AuthorityHost: &url.URL{Scheme: "http", Host: "login.example"}},
		"a host alone":      {AuthorityHost: &url.URL{Scheme: "https", Host: "login.example", Path: "/tenant"}},
		"--azure-tenant-id": {TenantID: "my tenant"},
		"not both":          {ClientSecretFile: empty, ClientCertificateFile: empty},
		"is empty":          {ClientSecretFile: empty},
		"client secret":     {ClientSecretFile: empty + ".missing"},
		"PEM or PKCS#12":    {ClientCertificateFile: empty},
	} {
		if _, err := Cloud().New(providers.Config{Azure: config}); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%+v: got %v, want %q", config, err, says)
		}
	}
}

func TestAFederatedAzureNamesTheViaThatWorks(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		for _, identity := range []providers.AzureIdentity{managed(web), viaNode} {
			n.pod(identity).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "via: federated")
		}
		n.pod(federated(app)).get(tokenPath).refused(http.StatusBadRequest, providers.ReasonProbe)
		wantCalls(t, &n.imds.Service, "", 0)
	}, func(s *setup) { s.config.Federated = true })
}
