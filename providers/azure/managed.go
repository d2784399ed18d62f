package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// managedIdentities gets tokens of the identities attached to the machine. It
// does not use azidentity, which would keep a token for every resource that a pod
// names until the process ends, renew none early, and drop the ids in the reply.
type managedIdentities struct {
	service  imds
	metadata *metadata
	calls    upstream.Semaphore[string]
}

func (m *managedIdentities) token(ctx context.Context, key tokenKey) (rawToken, *providers.Refusal) {
	switch {
	case m.service.base == nil:
		return rawToken{}, refused("there is no metadata service behind this proxy to give a managed identity's token").
			WithFix("use via: federated")
	case key.Via != providers.ViaNode && (key.Via != providers.ViaManagedIdentity || key.Selector.Kind == byDefault):
		// Without a selector, the service would answer as the node.
		return rawToken{}, refused("the granted identity has no id to select it by").WithFix("give it a clientId")
	}
	release, err := m.calls.Acquire(ctx, key.name())
	if err != nil {
		return rawToken{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, imdsName, err)
	}
	params := url.Values{"api-version": {tokenVersion}, "resource": {key.Resource}}
	if key.Selector.Kind != byDefault {
		params.Set(key.Selector.Kind.String(), key.Selector.ID)
	}
	got, err := m.service.call(ctx, tokenPath, params, "")
	release()
	switch {
	case err != nil:
		return rawToken{}, upstream.Unreachable(providers.ReasonCredentialUnavailable, imdsName, err)
	case got.Status == http.StatusNotFound, got.Transient(): // 404: the service is updating
		return rawToken{}, unavailable(providers.ReasonCredentialUnavailable, got)
	case got.Status/100 == 4:
		return rawToken{}, m.explain(ctx, key, got)
	}
	return readToken(got)
}

func readToken(got *upstream.Reply) (rawToken, *providers.Refusal) {
	var reply struct {
		AccessToken string      `json:"access_token"`
		ExpiresOn   json.Number `json:"expires_on"`
		ExpiresIn   json.Number `json:"expires_in"`
		ClientID    string      `json:"client_id"`
		ObjectID    string      `json:"object_id"`
		ResourceID  string      `json:"msi_res_id"`
	}
	if got.Status != http.StatusOK || json.Unmarshal(got.Body, &reply) != nil || reply.AccessToken == "" {
		return rawToken{}, malformedReply(imdsName)
	}
	seconds, err := cmp.Or(reply.ExpiresOn, reply.ExpiresIn).Int64()
	if err != nil {
		return rawToken{}, malformedReply(imdsName)
	}
	if reply.ExpiresOn == "" {
		seconds += time.Now().Unix()
	}
	return rawToken{
		value:   providers.NewSecret(reply.AccessToken),
		expires: time.Unix(seconds, 0),
		echoed:  ids{byClientID: reply.ClientID, byObjectID: reply.ObjectID, byResourceID: reply.ResourceID},
	}, nil
}

// explain words the metadata service's refusal of a token.
func (m *managedIdentities) explain(ctx context.Context, key tokenKey, got *upstream.Reply) *providers.Refusal {
	e := readOAuthError(got.Body)
	refusal := refused("%s refused the token with %d: %q", imdsName, got.Status, e.text())
	description := strings.ToLower(e.Description)
	switch {
	case e.Error == "invalid_resource", e.code() == codeNoResource:
		return refusal.WithFix(resourceFix)
	case strings.Contains(description, "multiple user assigned identities"):
		return refusal.WithFix("select one with client_id; SDKs take it from AZURE_CLIENT_ID")
	case !strings.Contains(description, "identity not found"):
		return refusal
	case key.Selector.Kind == byDefault:
		refusal = refused("the node has no managed identity (Identity not found)")
	default:
		refusal = refused("the identity %q is not attached to this node (Identity not found)", key.Selector.ID)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	vm, _ := m.metadata.machine(ctx) // the command has placeholders if this fails
	return refusal.WithFix("attach it: %s", assignCommand(vm, key.source))
}

func assignCommand(vm machine, s source) string {
	kind, name := "vm", cmp.Or(vm.name, "VM_NAME")
	if vm.scaleSet != "" {
		kind, name = "vmss", vm.scaleSet
	}
	identity := azLookup(s.Selector, "id", "IDENTITY_RESOURCE_ID")
	if s.Selector.Kind == byResourceID {
		identity = providers.ShellQuote(s.Selector.ID)
	} else if s.ResourceID != "" {
		identity = providers.ShellQuote(s.ResourceID)
	}
	return fmt.Sprintf("az %s identity assign --subscription %s --resource-group %s --name %s --identities %s", kind,
		providers.ShellQuote(cmp.Or(vm.subscription, "SUBSCRIPTION")), providers.ShellQuote(cmp.Or(vm.resourceGroup, "RESOURCE_GROUP")), providers.ShellQuote(name), identity)
}
