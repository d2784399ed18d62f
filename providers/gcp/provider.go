// Package gcp answers pods as Google's metadata server would, on nodes that are
// not Google's. It exchanges each pod's service account token for Google's tokens,
// and never describes a machine.
package gcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

var (
	providerSyntax = regexp.MustCompile(`^(projects/(\d+)/locations/global/workloadIdentityPools/([a-z0-9-]+))/providers/[a-z0-9-]+$`)
	// An old project's id may start with a domain and a colon.
	projectSyntax = regexp.MustCompile(`^([a-z0-9.-]+:)?[a-z][a-z0-9-]*$`)
)

// Cloud returns Google, for the command line.
func Cloud() providers.Cloud {
	return providers.Cloud{
		Name: providers.GCP,
		New: func(cfg providers.Config) (providers.Provider, error) {
			return newProvider(cfg, upstream.Credentials(providers.ServiceGCPSTS, cfg.Observer), upstream.Credentials(providers.ServiceGCPIAM, cfg.Observer))
		},

		// The vendor's name would not do, because a Chromebook has it too.
		Firmware:      map[string]string{"product_name": "google compute engine"},
		FederatedOnly: "Google Compute Engine",
		Audiences:     func(cfg providers.Config) []string { return []string{cfg.GCP.Audience()} },
		Advice: providers.Advice{
			Service: "Google's STS", Algorithms: []string{"RS256", "ES256"}, TakesUploadedKeys: true,
			Fix: "Allow the node to reach it and iamcredentials.googleapis.com, or set HTTPS_PROXY or --gcp-sts-endpoint.",
		},
	}
}

// pool is the workload identity pool, and its provider that trusts the cluster.
type pool struct {
	// name and provider are whole resource names.
	name, provider    string
	id, projectNumber string
}

// service is Google's STS or its IAM Credentials API.
type service struct {
	name, flag string
	url        *url.URL
	client     *http.Client
}

type provider struct {
	*cache.Store[key, *token]
	// federatedTokens are the tokens from STS with which Google service accounts are impersonated.
	federatedTokens *cache.Cache[subject, federatedToken]
	cfg             providers.Config
	pool            pool
	sts, iam        service
}

func newProvider(cfg providers.Config, sts, iam *http.Client) (providers.Provider, error) {
	p := &provider{
		cfg: cfg,
		sts: service{"Google's STS", "--gcp-sts-endpoint", cmp.Or(cfg.GCP.STSEndpoint, &url.URL{Scheme: "https", Host: "sts.googleapis.com"}), sts},
		iam: service{"IAM Credentials", "--gcp-iam-endpoint", cmp.Or(cfg.GCP.IAMEndpoint, &url.URL{Scheme: "https", Host: "iamcredentials.googleapis.com"}), iam},
	}
	var err error
	p.pool, err = parsePool(cfg.GCP.WorkloadIdentityProvider)
	if err := errors.Join(err, checkProjectID(cfg.GCP.ProjectID), p.sts.check(), p.iam.check()); err != nil {
		return nil, err
	}
	p.federatedTokens = cache.New(cache.Config[subject, federatedToken]{Fetch: p.fetchFederatedToken, Size: 512})
	p.Store = cache.NewStore(cfg, granted, p.codec(), cache.Config[key, *token]{
		Fetch:          p.fetch,
		Timeout:        30 * time.Second,
		Wait:           tokenWait,
		Size:           1024,
		PerCaller:      tokensPerCaller,
		CallerRate:     2,
		CallerBurst:    10,
		CallerInFlight: 4,
	})
	return p, nil
}

func parsePool(provider string) (pool, error) {
	const form = "projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME, " +
		"as gcloud iam workload-identity-pools providers list --location global --workload-identity-pool POOL prints it"
	parts := providerSyntax.FindStringSubmatch(provider)
	switch {
	case provider == "":
		return pool{}, errors.New("nothing stands for the cluster at Google: set --gcp-workload-identity-provider to " + form)
	case parts == nil:
		return pool{}, fmt.Errorf("--gcp-workload-identity-provider %q must have the project's number, not its id, and nothing before projects/: %s", provider, form)
	}
	return pool{name: parts[1], provider: provider, projectNumber: parts[2], id: parts[3]}, nil
}

func checkProjectID(id string) error {
	if id != "" && !projectSyntax.MatchString(id) {
		return fmt.Errorf("--gcp-project-id %q must be the project's id, not its name or number; gcloud projects list prints it", id)
	}
	return nil
}

func (s *service) check() error {
	u := s.url
	if u.Scheme != "https" && u.Scheme != "http" || u.Host == "" || u.User != nil || u.RawQuery != "" || paths.Clean(u.Path) != "/" {
		return fmt.Errorf("%s %q must be a scheme and a host alone, such as https://sts.googleapis.com", s.flag, u.Redacted())
	}
	return nil
}

func (p *provider) Discover(context.Context) (providers.Node, error) {
	for _, s := range []service{p.sts, p.iam} {
		if s.url.Scheme == "http" && p.cfg.Logger != nil {
			p.cfg.Logger.Warn(s.flag+" is http, so tokens cross the network unencrypted; use it only for an emulator", zap.Stringer("url", s.url))
		}
	}
	return providers.Node{Cloud: providers.GCP, Account: cmp.Or(p.cfg.GCP.ProjectID, p.pool.projectNumber), CredentialService: p.sts.url.String()}, nil
}

func (p *provider) Close() {
	p.Store.Close()
	p.federatedTokens.Close()
	p.sts.client.CloseIdleConnections()
	p.iam.client.CloseIdleConnections()
}
