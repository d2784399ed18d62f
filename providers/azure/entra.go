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
	"slices"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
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

// entra gets tokens from Microsoft Entra ID.
type entra struct {
	cfg      providers.AzureConfig
	tokens   providers.TokenSource
	client   *http.Client
	metadata *metadata
	// endpoints caches the tenants' OpenID configurations, by URL.
	endpoints *lru.Cache[string, *upstream.Reply]
}

func (e *entra) token(ctx context.Context, key tokenKey) (rawToken, *providers.Refusal) {
	switch {
	case key.Selector.Kind != byClientID:
		return rawToken{}, refused("a federated identity needs a client id").WithFix("give it a clientId")
	case key.Tenant == "":
		return rawToken{}, noTenant()
	case !validTenant(key.Tenant):
		return rawToken{}, refused("the tenant %q is neither a GUID nor a domain", providers.Clip(key.Tenant))
	}
	authority := e.cfg.AuthorityHost
	if authority == nil {
		vm, err := e.metadata.machine(ctx)
		if err != nil {
			status := http.StatusServiceUnavailable
			if e.metadata.updating() {
				status = http.StatusGone
			}
			return rawToken{}, providers.Refuse(providers.ReasonCredentialUnavailable, status,
				"the node's cloud, and so its Entra, is not known yet: %v", err)
		}
		if authority = e.authorityIn(vm.environment); authority == nil {
			return rawToken{}, refused("the Entra of the cloud %q is not known", vm.environment).WithFix("set --azure-authority-host")
		}
	}

	call := &entraCall{entra: e, key: key, authority: authority}
	if e.cfg.ClientSecretFile != "" || e.cfg.ClientCertificateFile != "" {
		credential, err := call.fileCredential()
		if err != nil {
			return rawToken{}, refused("%v", err)
		}
		return call.redeem(ctx, credential)
	}
	got, refusal := call.withAssertion(ctx, providers.AzureAudience)
	if refusal == nil || !call.wrongAudience() {
		return got, refusal
	}
	// A sovereign cloud has an audience of its own, which the identity may trust instead.
	for _, cloud := range environments {
		if cloud.audience != "" && strings.EqualFold(cloud.host, authority.Hostname()) {
			if got, second := call.withAssertion(ctx, cloud.audience); second == nil {
				return got, nil
			}
		}
	}
	return rawToken{}, refusal
}

// authorityIn returns the Entra to use in a cloud, or nil if it is not known.
func (e *entra) authorityIn(environment string) *url.URL {
	if e.cfg.AuthorityHost != nil {
		return e.cfg.AuthorityHost
	}
	if known, ok := environments[strings.ToLower(environment)]; ok {
		return &url.URL{Scheme: "https", Host: known.host}
	}
	return nil
}

func validTenant(tenant string) bool {
	return tenant != "" && paths.Plain(tenant[:1], "") && !strings.ContainsAny(tenant, "/_") && plainPath(tenant)
}

func noTenant() *providers.Refusal {
	return refused("the federated identity has no tenant").
		WithFix("set --azure-tenant-id (chart: azure.tenantId), tenantId in the rule, or the service account's annotation azure.workload.identity/tenant-id")
}

// entraCall is one fetch. It makes a new azidentity credential, because a credential caches
// tokens: it would skip the service account token, prevent early renewal, and never shrink.
type entraCall struct {
	*entra
	key       tokenKey
	authority *url.URL
	// proof is the service account token or client secret that was sent to Entra.
	proof providers.Secret

	// got and err are the outcome of the latest HTTP exchange.
	got *upstream.Reply
	err error
	// otherHost is set if azidentity tried to call any host but the authority.
	otherHost string
}

func (c *entraCall) withAssertion(ctx context.Context, audience string) (rawToken, *providers.Refusal) {
	if c.tokens == nil {
		return rawToken{}, refused("a federated identity needs a service account token, and this caller has no service account").
			WithFix("use via: managed-identity")
	}
	minted, err := c.tokens.Token(ctx, c.key.Namespace, c.key.ServiceAccount, audience, 0)
	if err != nil {
		return rawToken{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a service account token to exchange")
	}
	c.proof = providers.NewSecret(minted)
	credential, err := azidentity.NewClientAssertionCredential(c.key.Tenant, c.key.Selector.ID,
		func(context.Context) (string, error) { return minted, nil },
		&azidentity.ClientAssertionCredentialOptions{ClientOptions: c.options(), DisableInstanceDiscovery: true})
	if err != nil {
		return rawToken{}, refused("the identity cannot be used: %v", err)
	}
	return c.redeem(ctx, credential)
}

// wrongAudience reports whether Entra may have wanted another audience.
func (c *entraCall) wrongAudience() bool {
	return c.got != nil && slices.Contains([]int{codeNoFederation, codeWrongAudience}, readOAuthError(c.got.Body).code())
}

// fileCredential signs in with a client secret or certificate, for platforms that
// have neither a metadata service nor service account tokens.
func (c *entraCall) fileCredential() (azcore.TokenCredential, error) {
	if file := c.cfg.ClientSecretFile; file != "" {
		var err error
		if c.proof, err = readClientSecret(file); err != nil {
			return nil, err
		}
		return azidentity.NewClientSecretCredential(c.key.Tenant, c.key.Selector.ID, c.proof.Reveal(),
			&azidentity.ClientSecretCredentialOptions{ClientOptions: c.options(), DisableInstanceDiscovery: true})
	}
	chain, key, err := readClientCertificate(c.cfg.ClientCertificateFile)
	if err != nil {
		return nil, err
	}
	return azidentity.NewClientCertificateCredential(c.key.Tenant, c.key.Selector.ID, chain, key,
		&azidentity.ClientCertificateCredentialOptions{ClientOptions: c.options(), DisableInstanceDiscovery: true})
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

func (c *entraCall) redeem(ctx context.Context, credential azcore.TokenCredential) (rawToken, *providers.Refusal) {
	c.got, c.err = nil, nil
	// A slash that ends the resource stays: it is part of the audience.
	issued, err := credential.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{c.key.Resource + "/.default"}})
	switch {
	case err == nil && issued.Token != "":
		return rawToken{value: providers.NewSecret(issued.Token), expires: issued.ExpiresOn}, nil
	case c.err != nil:
		return rawToken{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, entraName, c.err).
			WithFix("the node must reach %s; set HTTPS_PROXY if it needs a proxy", c.authority.Host)
	case c.got != nil && c.got.Transient():
		return rawToken{}, upstream.Unavailable(providers.ReasonCredentialUnavailable, entraName, c.got, c.proof.Reveal())
	case c.got != nil && c.got.Status/100 == 4:
		return rawToken{}, c.explain()
	}
	// The tenant's cached OpenID configuration may be the cause.
	for _, address := range c.endpoints.Keys() {
		if strings.Contains(address, "/"+c.key.Tenant+"/") {
			c.endpoints.Remove(address)
		}
	}
	if c.otherHost != "" {
		return rawToken{}, refused("the call for %s was redirected to %q, and not sent", c.authority.Host, providers.Clip(c.otherHost)).
			WithFix("unset AZURE_REGIONAL_AUTHORITY_NAME and MSAL_FORCE_REGION for imds-proxy, or set --azure-authority-host")
	}
	return rawToken{}, malformedReply(entraName)
}

// options turn azidentity's retries off. They last for minutes, and the cache retries anyway.
func (c *entraCall) options() azcore.ClientOptions {
	options := azcore.ClientOptions{Transport: c, Retry: policy.RetryOptions{MaxRetries: -1}}
	options.Cloud.ActiveDirectoryAuthorityHost = c.authority.String()
	return options
}

// Do is azidentity's transport. It keeps the reply, which azidentity flattens into text.
func (c *entraCall) Do(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" || !strings.EqualFold(r.URL.Host, c.authority.Host) {
		c.otherHost = r.URL.Host
		return nil, errors.New("not the authority")
	}
	if known, ok := c.endpoints.Get(r.URL.String()); ok && r.Method == http.MethodGet {
		return known.Response(r), nil
	}
	if c.got, c.err = upstream.Read(c.client.Do(r)); c.err != nil {
		return nil, c.err
	}
	if r.Method == http.MethodGet && c.got.Status == http.StatusOK {
		c.endpoints.Add(r.URL.String(), c.got)
	}
	return c.got.Response(r), nil
}
