package main

import (
	"fmt"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/azure"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// identityHeader is no secret, since every container of the pod may have its tokens.
// Like Metadata: true, it shows that the client can set a header. A request that an
// application was tricked into making cannot.
const identityHeader = "imds-proxy"

func azureCloud() cloud {
	var clientIDs, resources []string
	return cloud{
		Cloud:         azure.Cloud(),
		addServeFlags: addAzureFlags,
		doctorFlags:   []string{"azure-authority-host"},
		addSidecarFlags: func(flags *pflag.FlagSet, settings *providers.Config) {
			cfg := &settings.Azure
			cfg.AppServiceHeader = identityHeader
			flags.StringSliceVar(&clientIDs, "azure-client-id", nil, "client `ID` of an identity to serve; repeatable, and the first is the default")
			flags.StringSliceVar(&resources, "azure-resource", nil, "`URI` of a resource whose token is prefetched; repeatable, and other resources are then refused")
			flags.StringVar(&cfg.ClientSecretFile, "azure-client-secret-file", "", "`FILE` that holds the application's client secret")
			flags.StringVar(&cfg.ClientCertificateFile, "azure-client-certificate-file", "", "`FILE` that holds the application's certificate and key, as PEM or PKCS#12")
			addAzureFlags(flags, settings)
		},
		identityFlags:   []string{"azure-client-id", "azure-resource"},
		credentialFlags: []string{"azure-client-secret-file", "azure-client-certificate-file"},
		grant: func(rule *policy.Rule, fromFile bool) {
			for _, clientID := range clientIDs {
				identity := policy.Azure{ClientID: clientID, Resources: resources}
				if fromFile {
					identity.Via = providers.ViaFederated
				}
				rule.Azure = append(rule.Azure, identity)
			}
		},
		checkSidecar: checkAzureSidecar,
		variables:    azureVariables,
	}
}

func addAzureFlags(flags *pflag.FlagSet, settings *providers.Config) {
	flags.Var(urlValue{&settings.Azure.AuthorityHost}, "azure-authority-host",
		"`URL` of Microsoft Entra (default: that of the machine's Azure cloud, or else of the public cloud)")
	flags.StringVar(&settings.Azure.TenantID, "azure-tenant-id", "", "`ID` of the Entra tenant, for identities that are not managed identities and name no tenant")
}

func checkAzureSidecar(rule policy.Rule, settings providers.Config) error {
	for _, identity := range rule.Azure {
		if identity.Via == providers.ViaFederated && identity.TenantID == "" && settings.Azure.TenantID == "" {
			return fmt.Errorf("the identity %s has no tenant; give --azure-tenant-id", identity.ClientID)
		}
	}
	return nil
}

func azureVariables(origin string, _ providers.Config) ([]string, error) {
	return []string{
		"IDENTITY_ENDPOINT=" + origin + providers.AzureAppServicePath,
		"IDENTITY_HEADER=" + identityHeader,
		"AZURE_POD_IDENTITY_AUTHORITY_HOST=" + origin,
	}, nil
}
