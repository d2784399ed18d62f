package azure

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"os"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"

	"github.com/imds-proxy/imds-proxy/providers"
)

// withFile signs in with a client secret or certificate, for platforms that
// have neither a metadata service nor service account tokens.
func (c *entraCall) withFile(ctx context.Context) (rawToken, *providers.Refusal) {
	credential, err := c.fileCredential()
	if err != nil {
		return rawToken{}, refused("%v", err)
	}
	return c.redeem(ctx, credential)
}

func (c *entraCall) fileCredential() (azcore.TokenCredential, error) {
	if file := c.cfg.ClientSecretFile; file != "" {
		var err error
		if c.shown, err = readClientSecret(file); err != nil {
			return nil, err
		}
		return azidentity.NewClientSecretCredential(c.key.Tenant, c.key.Selector.ID, c.shown.Reveal(),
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
