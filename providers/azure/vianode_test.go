package azure

import (
	"cmp"
	"fmt"
	"net/http"
	"testing"

	"github.com/imds-proxy/imds-proxy/providers"
)

// issueOpaqueTokens makes the token endpoint one whose replies never say whose
// the default identity is. statuses holds the client ids for which it fails.
func (n *node) issueOpaqueTokens(defaultID string, statuses map[string]int) (calls *int) {
	calls = new(int)
	n.network.Metadata = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != tokenPath {
			n.imds.ServeHTTP(w, r)
			return
		}
		*calls++
		id := cmp.Or(r.URL.Query().Get("client_id"), defaultID)
		if status := statuses[id]; status != 0 {
			http.Error(w, `{"error":"invalid_request","error_description":"Identity not found"}`, status)
			return
		}
		fmt.Fprintf(w, `{"access_token":"opaque-%s","token_type":"Bearer","expires_in":"3600"}`, id)
	})
	return calls
}

func TestViaNodeTellsAnUnnamedDefaultIdentityFromTheReservedOnes(t *testing.T) {
	reserving := func(n *node, reserved ...providers.AzureIdentity) *pod {
		p := n.pod(viaNode)
		p.Grant.AzureReserved = reserved
		return p
	}
	t.Run("it is none of them", func(t *testing.T) {
		onNode(t, func(t *testing.T, n *node) {
			calls := n.issueOpaqueTokens("system", map[string]int{batch.ClientID: http.StatusBadRequest})
			p := reserving(n, managed(web), managed(batch), managed(web))
			for range 10 {
				if got := p.get(vaultToken, header).token(); got != "opaque-system" {
					t.Fatalf("got the token %s", got)
				}
			}
			if *calls != 4 {
				t.Errorf("%d upstream calls, want 4", *calls)
			}
		})
	})
	t.Run("it is one of them", func(t *testing.T) {
		onNode(t, func(_ *testing.T, n *node) {
			n.issueOpaqueTokens(web.ClientID, nil)
			reserving(n, managed(batch)).get(vaultToken, header).ok()
			reserving(n, managed(batch), managed(web)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "is reserved")
		})
	})
	t.Run("one of them is refused for another cause than its absence", func(t *testing.T) {
		onNode(t, func(_ *testing.T, n *node) {
			n.issueOpaqueTokens(web.ClientID, nil)
			service := n.network.Metadata
			n.network.Metadata = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Query().Has("client_id") {
					http.Error(w, "Blocked", http.StatusForbidden)
					return
				}
				service.ServeHTTP(w, r)
			})
			reserving(n, managed(web)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "Blocked")
		})
	})
	t.Run("one of them cannot be asked for", func(t *testing.T) {
		onNode(t, func(_ *testing.T, n *node) {
			n.issueOpaqueTokens("system", map[string]int{web.ClientID: http.StatusTooManyRequests})
			reserving(n, managed(web)).get(vaultToken, header).refused(http.StatusServiceUnavailable, providers.ReasonCredentialUnavailable)
		})
	})
	t.Run("they are too many to ask for", func(t *testing.T) {
		onNode(t, func(_ *testing.T, n *node) {
			n.issueOpaqueTokens("system", nil)
			var many []providers.AzureIdentity
			for i := range 9 {
				many = append(many, providers.AzureIdentity{ClientID: fmt.Sprint(i)})
			}
			reserving(n, many...).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "does not say whose")
		})
	})
}

func TestViaNodeIsNoWayRoundTheResourcesOfANamedIdentity(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		for _, selector := range append(selectorsOf(web), "") {
			p := n.pod(viaNode, managed(web, vault))
			p.get(vaultToken+selector, header).isOf(web.ClientID)
			p.get(tokenFor+storage+selector, header).refused(http.StatusBadRequest, providers.ReasonResourceNotAllowed)
		}
	}, func(s *setup) {
		s.machine.NoSystemIdentity, s.machine.Identities = true, s.machine.Identities[:1]
	})
}
