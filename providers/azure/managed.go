package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// managedIdentities gets tokens of the identities attached to the machine. It
// does not use azidentity, which would keep a token for every resource that a pod
// names until the process ends, renew none early, and drop the ids in the reply.
type managedIdentities struct {
	service  *imds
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
	got, err := m.call(ctx, key)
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

func (m *managedIdentities) call(ctx context.Context, key tokenKey) (*upstream.Reply, error) {
	done, err := m.calls.Acquire(ctx, key.name())
	if err != nil {
		return nil, err
	}
	defer done()
	params := url.Values{"api-version": {tokenVersion}, "resource": {key.Resource}}
	if key.Selector.Kind != byDefault {
		params.Set(key.Selector.Kind.String(), key.Selector.ID)
	}
	return m.service.call(ctx, tokenPath, params, "")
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
