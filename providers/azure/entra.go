package azure

import (
	"context"
	"errors"
	"net/http"
	"net/url"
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
	// endpoints holds the tenants' OpenID configurations, by URL.
	endpoints *lru.Cache[string, *upstream.Reply]
}

func newEntra(cfg providers.Config, client *http.Client, meta *metadata) *entra {
	endpoints, _ := lru.New[string, *upstream.Reply](64) // fails only on a size under one
	return &entra{cfg: cfg.Azure, tokens: cfg.Tokens, client: client, metadata: meta, endpoints: endpoints}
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
		return call.withFile(ctx)
	}
	got, refusal := call.withAssertion(ctx, providers.AzureAudience)
	if refusal == nil || !call.wrongAudience() {
		return got, refusal
	}
	for _, cloud := range environments {
		if cloud.audience != "" && strings.EqualFold(cloud.host, authority.Hostname()) {
			if got, second := call.withAssertion(ctx, cloud.audience); second == nil {
				return got, nil
			}
		}
	}
	return rawToken{}, refusal
}

// entraCall is one fetch. It makes its own azidentity credential, whose cache
// would otherwise skip the assertion, defeat early renewal and never shrink.
type entraCall struct {
	*entra
	key       tokenKey
	authority *url.URL
	// shown is the assertion or secret that the call proves itself with.
	shown providers.Secret

	// The outcome of the latest exchange.
	got     *upstream.Reply
	err     error
	strayed string
}

// options turn azidentity's retries off: they last for minutes, and the cache
// has its own.
func (c *entraCall) options() azcore.ClientOptions {
	options := azcore.ClientOptions{Transport: c, Retry: policy.RetryOptions{MaxRetries: -1}}
	options.Cloud.ActiveDirectoryAuthorityHost = c.authority.String()
	return options
}

// Do is azidentity's transport.
func (c *entraCall) Do(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" || !strings.EqualFold(r.URL.Host, c.authority.Host) {
		c.strayed = r.URL.Host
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

func (c *entraCall) withAssertion(ctx context.Context, audience string) (rawToken, *providers.Refusal) {
	if c.tokens == nil {
		return rawToken{}, refused("a federated identity needs a service account token, and this caller has no service account").
			WithFix("use via: managed-identity")
	}
	minted, err := c.tokens.Token(ctx, c.key.Namespace, c.key.ServiceAccount, audience, 0)
	if err != nil {
		return rawToken{}, upstream.Failure(err, providers.ReasonCredentialUnavailable, "a service account token to exchange")
	}
	c.shown = providers.NewSecret(minted)
	credential, err := azidentity.NewClientAssertionCredential(c.key.Tenant, c.key.Selector.ID,
		func(context.Context) (string, error) { return minted, nil },
		&azidentity.ClientAssertionCredentialOptions{ClientOptions: c.options(), DisableInstanceDiscovery: true})
	if err != nil {
		return rawToken{}, refused("the identity cannot be used: %v", err)
	}
	return c.redeem(ctx, credential)
}

func (c *entraCall) redeem(ctx context.Context, credential azcore.TokenCredential) (rawToken, *providers.Refusal) {
	c.got, c.err = nil, nil
	// A slash that ends the resource stays: it is part of the audience.
	issued, err := credential.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{c.key.Resource + defaultScope}})
	switch {
	case err == nil && issued.Token != "":
		return rawToken{value: providers.NewSecret(issued.Token), expires: issued.ExpiresOn}, nil
	case c.err != nil:
		return rawToken{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, entraName, c.err).
			WithFix("the node must reach %s; set HTTPS_PROXY if it needs a proxy", c.authority.Host)
	case c.got != nil && c.got.Transient():
		return rawToken{}, upstream.Unavailable(providers.ReasonCredentialUnavailable, entraName, c.got, c.shown.Reveal())
	case c.got != nil && c.got.Status/100 == 4:
		return rawToken{}, c.explain()
	}
	// The configuration that was kept may be what is wrong.
	for _, address := range c.endpoints.Keys() {
		if strings.Contains(address, "/"+c.key.Tenant+"/") {
			c.endpoints.Remove(address)
		}
	}
	if c.strayed != "" {
		return rawToken{}, refused("the call for %s was redirected to %q, and not sent", c.authority.Host, providers.Clip(c.strayed)).
			WithFix("unset AZURE_REGIONAL_AUTHORITY_NAME and MSAL_FORCE_REGION for imds-proxy, or set --azure-authority-host")
	}
	return rawToken{}, malformedReply(entraName)
}

// wrongAudience reports whether Entra may have wanted another audience.
func (c *entraCall) wrongAudience() bool {
	return c.got != nil && slices.Contains([]int{codeNoFederation, codeWrongAudience}, readFault(c.got.Body).code())
}
