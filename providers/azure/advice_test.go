package azure

import (
	"fmt"
	"net/http"
	"net/url"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestAnUnattachedIdentityGetsTheCommandThatAttachesIt(t *testing.T) {
	const where = " identity assign --subscription " + emulator.AzureSubscriptionID + " --resource-group "
	lookUp := `"$(az identity list --query "[?clientId=='` + app.ClientID + `'].id" --output tsv)"`
	for name, test := range map[string]struct {
		compute  map[string]string
		identity providers.AzureIdentity
		selector string
		want     string
	}{
		"a scale set": {identity: managed(app), want: "az vmss" + where + "nodes --name aks-pool-12345678-vmss --identities " + lookUp},
		"a flexible scale set's machine": {
			compute:  map[string]string{"resourceId": "/x/Microsoft.Compute/virtualMachines/vm1", "name": "vm1", "resourceGroupName": "it's(mine)"},
			identity: providers.AzureIdentity{Via: providers.ViaManagedIdentity, ClientID: app.ClientID, ResourceID: app.ResourceID},
			want:     "az vm" + where + `'it'\''s(mine)' --name vm1 --identities ` + app.ResourceID,
		},
		"a hostile resource id": {identity: viaNode, selector: "&msi_res_id=" + url.QueryEscape("$(reboot)';x"), want: `--identities '$(reboot)'\'';x'`},
		"a hostile client id":   {identity: viaNode, selector: "&client_id=" + url.QueryEscape("`reboot`"), want: "--identities IDENTITY_RESOURCE_ID"},
	} {
		t.Run(name, func(t *testing.T) {
			onNode(t, func(t *testing.T, n *node) {
				for field, value := range test.compute {
					n.imds.SetCompute(field, value)
				}
				p := n.pod(test.identity)
				p.get(vaultToken+test.selector, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "is not attached", test.want)
				if status := p.Credentials(n)[0]; status.Failure == nil || status.Failure.Fix == "" || status.Failure.Identity != status.Identity {
					t.Errorf("the status is %+v", status)
				}
			})
		})
	}
}

func TestOtherRefusalsOfTheServiceHaveTheirRemedy(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.pod(viaNode).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "Multiple user assigned", "AZURE_CLIENT_ID")
		for _, identity := range []providers.AzureIdentity{managed(web), federated(app)} {
			n.pod(identity).get(tokenFor+"https://vault.invalid", header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "AADSTS500011", "check the resource")
		}
		n.imds.Inject(emulator.Fault{Status: http.StatusNotFound})
		n.pod(managed(web)).get(vaultToken, header).refused(http.StatusNotFound, providers.ReasonCredentialUnavailable, "404")
	}, func(s *setup) { s.machine.NoSystemIdentity = true })
}

func TestEachEntraErrorHasItsRemedy(t *testing.T) {
	const federate = "az identity federated-credential create --name shop-api-5b22fa74 --identity-name app --resource-group nodes --subscription " +
		emulator.AzureSubscriptionID + " --issuer " + issuerURL + " --subject system:serviceaccount:shop:api --audiences api://AzureADTokenExchange"
	for code, says := range map[int]string{
		70021: federate, 70025: federate, 700211: federate, 700212: federate, 700213: federate,
		700016: "not an object id", 90002: "correct the tenant", 700024: "clocks", 700027: "signing keys",
		90061: issuerURL + ".well-known/openid-configuration", 12345: "something new",
	} {
		onNode(t, func(_ *testing.T, n *node) {
			n.entra.Inject(emulator.Fault{Path: "/token", Status: 400, Body: fmt.Sprintf(
				`{"error":"invalid_client","error_description":"AADSTS%[1]d: something new\r\nTrace ID: 1","error_codes":[%[1]d]}`, code)})
			identity := federated(app)
			identity.ResourceID = app.ResourceID
			status, reason := http.StatusBadRequest, providers.ReasonCredentialRefused
			if code == 700024 {
				status, reason = http.StatusServiceUnavailable, providers.ReasonCredentialUnavailable
			}
			n.pod(identity).get(vaultToken, header).refused(status, reason, fmt.Sprintf("AADSTS%d: something new", code), says)
		})
	}
}

// SDKs would retry a 503 for minutes, and no HTTP proxy stands before the metadata service.
func TestAnErrorPageOfTheServiceIsALastingRefusal(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.imds.Inject(emulator.Fault{Status: http.StatusForbidden, Body: "<h1>Blocked by the host</h1>"})
		n.pod(managed(web)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "403", "Blocked by the host")
	})
}
