package clouds

import (
	"fmt"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// identityHeader is no secret: every container of the pod may have its tokens.
// Like Metadata: true, it shows that a client can set a header, which a request
// that an application was tricked into making cannot.
const identityHeader = "imds-proxy"

func azure() Cloud {
	return Cloud{
		Name: providers.Azure,
		// The vendor would not do: it is the same for any Hyper-V guest.
		signs:        []sign{{"chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77"}},
		ServeFlags:   azureServeFlags,
		SidecarFlags: azureSidecar,
		// Which of them a node mints is not known until it has read its description.
		Audiences: func(providers.Config) []string {
			return []string{providers.AzureAudience, providers.AzureUSGovAudience, providers.AzureChinaAudience}
		},
		Advice: Advice{
			Service: "Entra", EndpointFlag: "azure-authority-host", Algorithms: []string{"RS256"},
			WithoutService: "federated identities fail; managed identities do not need it",
			Fix:            "Allow the node to reach it (service tag AzureActiveDirectory), or set HTTPS_PROXY or --azure-authority-host.",
		},
	}
}

func azureServeFlags(flags *pflag.FlagSet, settings *providers.Config) {
	URLFlag(flags, &settings.Azure.AuthorityHost, "azure-authority-host", "`URL` of Entra, for federation (default: the node's cloud's)")
	flags.StringVar(&settings.Azure.TenantID, "azure-tenant-id", "", "`ID` of the tenant of federated identities that name none")
}

func azureSidecar(flags *pflag.FlagSet, settings *providers.Config) Sidecar {
	var clientIDs, resources []string
	cfg := &settings.Azure
	flags.StringSliceVar(&clientIDs, "azure-client-id", nil, "client `ID` of an identity to serve; repeatable, and the first is the default")
	flags.StringSliceVar(&resources, "azure-resource", nil, "`URI` of a resource to fetch ahead; repeatable, and no other is then served")
	flags.StringVar(&cfg.ClientSecretFile, "azure-client-secret-file", "", "`FILE` of an application's client secret")
	flags.StringVar(&cfg.ClientCertificateFile, "azure-client-certificate-file", "", "`FILE` of an application's certificate and key, PEM or PKCS#12")
	URLFlag(flags, &cfg.AuthorityHost, "azure-authority-host", "`URL` of Entra (default: the machine's cloud's, or the public one)")
	flags.StringVar(&cfg.TenantID, "azure-tenant-id", "", "`ID` of the tenant, with a token, secret or certificate file")
	return Sidecar{
		Cloud:         providers.Azure,
		IdentityFlags: []string{"azure-client-id", "azure-resource"},
		ProofFlags:    []string{"azure-client-secret-file", "azure-client-certificate-file"},
		Grant: func(rule *policy.Rule, exchanged bool) {
			for _, clientID := range clientIDs {
				identity := policy.Azure{ClientID: clientID, Resources: resources}
				if exchanged {
					identity.Via = providers.ViaFederated
				}
				rule.Azure = append(rule.Azure, identity)
			}
		},
		Complete: func() { cfg.AppServiceHeader = identityHeader },
		Check: func(rule policy.Rule) error {
			for _, identity := range rule.Azure {
				if identity.Via == providers.ViaFederated && identity.TenantID == "" && cfg.TenantID == "" {
					return fmt.Errorf("the identity %s has no tenant; give --azure-tenant-id", identity.ClientID)
				}
			}
			return nil
		},
		Variables: func(origin string) ([]string, error) {
			return []string{
				"IDENTITY_ENDPOINT=" + origin + providers.AzureAppServicePath,
				"IDENTITY_HEADER=" + identityHeader,
				"AZURE_POD_IDENTITY_AUTHORITY_HOST=" + origin,
			}, nil
		},
	}
}
