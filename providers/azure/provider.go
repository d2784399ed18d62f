// Package azure answers pods as Azure's Instance Metadata Service would, with
// each pod's own identity in place of the virtual machine's.
package azure

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// Cloud returns Azure, for the command line.
func Cloud() providers.Cloud {
	return providers.Cloud{
		Name:  providers.Azure,
		Probe: probe,
		New: func(cfg providers.Config) (providers.Provider, error) {
			if err := validate(cfg); err != nil {
				return nil, err
			}
			return newProvider(cfg, clients{
				metadata: upstream.Metadata(metadataLimits, cfg.Observer),
				identity: upstream.Metadata(identityLimits, cfg.Observer),
				entra:    upstream.Credentials(providers.ServiceEntra, cfg.Observer),
			}), nil
		},

		// The vendor's name would not do, because every Hyper-V guest has it.
		Firmware: map[string]string{"chassis_asset_tag": "7783-7084-3265-9085-8269-3286-77"},
		// Which audience a node uses is not known until it has read its description.
		Audiences: func(providers.Config) []string {
			return []string{providers.AzureAudience, providers.AzureUSGovAudience, providers.AzureChinaAudience}
		},
		Advice: providers.Advice{
			Service: "Entra", Algorithms: []string{"RS256"},
			WithoutService: "federated identities fail; managed identities do not need it",
			Fix:            "Allow the node to reach it (service tag AzureActiveDirectory), or set HTTPS_PROXY or --azure-authority-host.",
		},
	}
}

// clients reach the upstreams. The metadata service limits token calls apart from
// other calls, so each kind has its own client, and no token waits behind metadata.
type clients struct{ metadata, identity, entra *http.Client }

type provider struct {
	*cache.Store[tokenKey, *token]
	clients  clients
	metadata *metadata
	managed  *managedIdentities
	entra    *entra
	// reservations keeps a request's time from growing with the identities in the policy.
	reservations     *lru.Cache[reservationKey, reservation]
	defaultTenant    string
	appServiceHeader providers.Secret
}

func newProvider(cfg providers.Config, c clients) *provider {
	if cfg.Federated {
		cfg.Upstream = nil
	}
	meta := newMetadata(imds{base: cfg.Upstream, client: c.metadata})
	p := &provider{
		clients:  c,
		metadata: meta,
		managed: &managedIdentities{
			service:  imds{base: cfg.Upstream, client: c.identity},
			metadata: meta,
			calls:    upstream.Semaphore[string]{Slots: callsPerIdentity},
		},
		entra:            &entra{cfg: cfg.Azure, tokens: cfg.Tokens, client: c.entra, metadata: meta},
		defaultTenant:    strings.ToLower(cfg.Azure.TenantID),
		appServiceHeader: providers.NewSecret(cfg.Azure.AppServiceHeader),
	}
	// New fails only for a size of zero.
	p.reservations, _ = lru.New[reservationKey, reservation](128)
	p.entra.endpoints, _ = lru.New[string, *upstream.Reply](64)
	p.Store = cache.NewStore(cfg, p.granted, codec(cfg), cache.Config[tokenKey, *token]{
		Fetch:          p.fetch,
		Timeout:        30 * time.Second,
		Wait:           10 * time.Second,
		TransientTTL:   transientTTL,
		Size:           2048,
		PerCaller:      tokensPerCaller,
		CallerRate:     2,
		CallerBurst:    10,
		CallerInFlight: 2 * callsPerIdentity,
	})
	return p
}

func validate(cfg providers.Config) error {
	var problems []error
	if host := cfg.Azure.AuthorityHost; host != nil {
		if host.Scheme != "https" || host.Host == "" || host.User != nil || host.RawQuery != "" || paths.Clean(host.Path) != "/" {
			problems = append(problems, fmt.Errorf("--azure-authority-host %q must be https and a host alone, such as https://login.microsoftonline.com", host.Redacted()))
		}
	}
	if tenant := cfg.Azure.TenantID; tenant != "" && !validTenant(tenant) {
		problems = append(problems, fmt.Errorf("--azure-tenant-id %q must be the tenant's GUID or domain; az account show --query tenantId prints it", tenant))
	}
	if cfg.Federated && cfg.Azure.TenantID == "" {
		problems = append(problems, errors.New("a federated Azure needs its tenant: set --azure-tenant-id; az account show --query tenantId prints it"))
	}
	if cfg.Azure.ClientSecretFile != "" && cfg.Azure.ClientCertificateFile != "" {
		problems = append(problems, errors.New("give a client secret or a client certificate, not both"))
	}
	if file := cfg.Azure.ClientSecretFile; file != "" {
		_, err := readClientSecret(file)
		problems = append(problems, err)
	}
	if file := cfg.Azure.ClientCertificateFile; file != "" {
		_, _, err := readClientCertificate(file)
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}

// probe reports whether the service at base has an instance document.
func probe(ctx context.Context, base *url.URL) (bool, error) {
	service := imds{base: base, client: upstream.Metadata(upstream.Limits{}, nil)}
	defer service.client.CloseIdleConnections()
	answer, err := service.call(ctx, instancePath, url.Values{"api-version": {discoveryVersion}}, "")
	if err != nil {
		return false, err
	}
	if answer.Transient() {
		return false, fmt.Errorf("the metadata service answered %d", answer.Status)
	}
	_, err = parseDocument(answer.Body)
	return answer.Status == http.StatusOK && err == nil, nil
}

func (p *provider) Discover(ctx context.Context) (providers.Node, error) {
	vm, err := p.metadata.machine(ctx)
	if err != nil {
		return providers.Node{}, err
	}
	node := providers.Node{Cloud: providers.Azure, Region: vm.location, Account: vm.subscription}
	// In an Azure cloud whose Entra is not known, everything but federation still works.
	if authority := p.entra.authorityIn(vm.environment); authority != nil {
		node.CredentialService = authority.String()
	}
	return node, nil
}

func (p *provider) Close() {
	p.Store.Close()
	p.metadata.cache.Close()
	p.clients.metadata.CloseIdleConnections()
	p.clients.identity.CloseIdleConnections()
	p.clients.entra.CloseIdleConnections()
}
