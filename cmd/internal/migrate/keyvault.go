package migrate

import (
	"cmp"
	"context"
	"strconv"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

// SecretProviderClass is one for which the Key Vault provider uses an identity
// that is attached to the nodes. The provider is on the host network, so the
// proxy never sees that request.
type SecretProviderClass struct {
	// Name is NAMESPACE/NAME.
	Name string `json:"name"`
	// Parameter is useVMManagedIdentity or usePodIdentity.
	Parameter string `json:"parameter"`
	Identity  string `json:"identity"`
}

func readSecretProviderClasses(ctx context.Context, r *inventory.Reader) []SecretProviderClass {
	type object struct {
		kube.Object
		Spec struct {
			Provider   string
			Parameters map[string]string
		}
	}
	found := []SecretProviderClass{}
	for _, o := range inventory.List[object](ctx, r, "/apis/secrets-store.csi.x-k8s.io/v1/secretproviderclasses", inventory.Optional) {
		for _, use := range []struct{ parameter, identity string }{
			{"useVMManagedIdentity", cmp.Or(strings.TrimSpace(o.Spec.Parameters["userAssignedIdentityID"]), "the node's default identity")},
			{"usePodIdentity", "the pod's identity, from /host/token, which is not served"},
		} {
			// The provider reads its switches in this way, and fails on a value that is no boolean.
			if on, _ := strconv.ParseBool(strings.TrimSpace(o.Spec.Parameters[use.parameter])); on && o.Spec.Provider == "azure" {
				found = append(found, SecretProviderClass{o.Metadata.Namespace + "/" + o.Metadata.Name, use.parameter, use.identity})
			}
		}
	}
	return found
}
