package azure

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// environments gives each cloud's Entra and its own audience, by azEnvironment
// in lower case. Without a metadata service the name is empty.
var environments = map[string]struct{ host, audience string }{
	"":                       {host: "login.microsoftonline.com"},
	"azurepubliccloud":       {host: "login.microsoftonline.com"},
	"azureusgovernmentcloud": {host: "login.microsoftonline.us", audience: providers.AzureUSGovAudience},
	"azurechinacloud":        {host: "login.chinacloudapi.cn", audience: providers.AzureChinaAudience},
}

// tenantSyntax matches a GUID or a domain. The tenant becomes a segment of Entra's URL.
var tenantSyntax = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9-]*(\.[a-zA-Z0-9][a-zA-Z0-9-]*)*$`)

// federatedToken gets a token from Microsoft Entra ID.
func (p *provider) federatedToken(ctx context.Context, key tokenKey) (*token, error) {
	if key.Selector.Kind != byClientID {
		return nil, upstream.Refused("a federated identity needs a client id").WithFix("give it a clientId")
	}
	if !tenantSyntax.MatchString(key.Tenant) {
		return nil, badTenant(key.Tenant)
	}
	authority, err := p.authority(ctx)
	if err != nil {
		return nil, err
	}
	call := &entraCall{provider: p, key: key, host: authority}
	issued, err := call.signIn(ctx, providers.AzureAudience)
	// A sovereign cloud has an audience of its own, which the identity may trust instead.
	if refusal, ok := errors.AsType[*providers.Refusal](err); ok && upstream.Says(refusal, "aadsts70021:", "aadsts700212:") {
		for _, cloud := range environments {
			if cloud.audience != "" && strings.EqualFold(cloud.host, authority.Hostname()) {
				if issued, err := call.signIn(ctx, cloud.audience); err == nil {
					return issued, nil
				}
			}
		}
	}
	return issued, err
}

func badTenant(tenant string) *providers.Refusal {
	return upstream.Refused("the federated identity's tenant is %q, which is neither a GUID nor a domain", providers.Clip(tenant)).
		WithFix("set --azure-tenant-id (chart: azure.tenantId), tenantId in the rule, or the service account's annotation azure.workload.identity/tenant-id")
}

// authority returns the URL of the Entra to use.
func (p *provider) authority(ctx context.Context) (*url.URL, error) {
	if given := p.cfg.Azure.AuthorityHost; given != nil {
		return given, nil
	}
	vm, err := p.metadata.machine(ctx)
	if err != nil {
		return nil, err
	}
	environment := vm.compute("azEnvironment")
	if known, ok := environments[strings.ToLower(environment)]; ok {
		return &url.URL{Scheme: "https", Host: known.host}, nil
	}
	return nil, upstream.Refused("the Entra of the cloud %q is not known", environment).WithFix("set --azure-authority-host")
}

// entraCall is one fetch of a token from Entra. Each fetch makes a new azidentity credential,
// because a credential caches tokens. A reused credential would not send the service account token,
// would not renew early, and would never free its memory.
type entraCall struct {
	*provider
	key  tokenKey
	host *url.URL
	// sent is the service account token that went to Entra. With a client secret, it holds only that secret.
	sent upstream.Assertion
	// got is the result of the latest HTTP exchange.
	got *upstream.Result
	// otherHost is set if azidentity tried to call any host but Entra's.
	otherHost string
}

func (c *entraCall) signIn(ctx context.Context, audience string) (*token, error) {
	credential, err := c.credential(ctx, audience)
	if err != nil {
		return nil, err
	}
	// A slash that ends the resource stays: it is part of the audience.
	issued, err := credential.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{c.key.Resource + "/.default"}})
	if err == nil {
		return &token{Token: cache.NewSecret(issued.Token), Expires: issued.ExpiresOn}, nil
	}
	if c.otherHost != "" || c.got == nil || c.got.Status == http.StatusOK {
		c.openIDConfigs.Purge() // a cached configuration may be the cause
	}
	switch {
	case c.otherHost != "":
		return nil, upstream.Refused("the call for %s was redirected to %q, and not sent", c.host.Host, providers.Clip(c.otherHost)).
			WithFix("unset AZURE_REGIONAL_AUTHORITY_NAME and MSAL_FORCE_REGION for imds-proxy, or set --azure-authority-host")
	case c.got == nil:
		return nil, errors.New("azidentity gave up before it called Entra")
	}
	return nil, c.advice(c.got.NoToken(c.sent.Token.Reveal()))
}

// credential makes the azidentity credential, which signs in with a service account token. On
// platforms without service account tokens, a sidecar may be given a client secret or certificate
// instead.
func (c *entraCall) credential(ctx context.Context, audience string) (azcore.TokenCredential, error) {
	// The retries of azidentity last for minutes, and the cache retries anyway.
	options := azcore.ClientOptions{Transport: c, Retry: policy.RetryOptions{MaxRetries: -1}}
	options.Cloud.ActiveDirectoryAuthorityHost = c.host.String()
	tenant, clientID := c.key.Tenant, c.key.Selector.ID

	var err error
	switch files := c.cfg.Azure; {
	case files.ClientSecretFile != "":
		if c.sent.Token, err = readClientSecret(files.ClientSecretFile); err != nil {
			return nil, upstream.Refused("%v", err)
		}
		return azidentity.NewClientSecretCredential(tenant, clientID, c.sent.Token.Reveal(),
			&azidentity.ClientSecretCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
	case files.ClientCertificateFile != "":
		chain, key, err := readClientCertificate(files.ClientCertificateFile)
		if err != nil {
			return nil, upstream.Refused("%v", err)
		}
		return azidentity.NewClientCertificateCredential(tenant, clientID, chain, key,
			&azidentity.ClientCertificateCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
	}
	if c.sent, err = upstream.Mint(ctx, c.cfg.Tokens, c.key.Namespace, c.key.ServiceAccount, audience, 0); err != nil {
		return nil, err
	}
	return azidentity.NewClientAssertionCredential(tenant, clientID, func(context.Context) (string, error) { return c.sent.Token.Reveal(), nil },
		&azidentity.ClientAssertionCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
}

// Do is azidentity's transport. Its only GET is for the tenant's OpenID configuration.
func (c *entraCall) Do(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" || !strings.EqualFold(r.URL.Host, c.host.Host) {
		c.otherHost = r.URL.Host
		return nil, errors.New("not Entra's host")
	}
	known := false
	if c.got, known = c.openIDConfigs.Get(r.URL.String()); !known {
		c.got = c.entra.Send(r)
	}
	if r.Method == http.MethodGet && c.got.Status == http.StatusOK {
		c.openIDConfigs.Add(r.URL.String(), c.got)
	}
	return c.got.Response(r)
}

func readClientSecret(file string) (providers.Secret, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return providers.Secret{}, fmt.Errorf("reading the client secret: %w", err)
	}
	text := strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff"))
	if text == "" {
		return providers.Secret{}, fmt.Errorf("the client secret file %s is empty", file)
	}
	return providers.NewSecret(text), nil
}

func readClientCertificate(file string) ([]*x509.Certificate, crypto.PrivateKey, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, nil, fmt.Errorf("reading the client certificate: %w", err)
	}
	chain, key, err := azidentity.ParseCertificates(data, nil)
	if err != nil {
		return nil, nil, fmt.Errorf("the client certificate file %s must hold a certificate and its RSA key, as PEM or PKCS#12 with no password: %w", file, err)
	}
	return chain, key, nil
}
