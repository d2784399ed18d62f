package azure

import (
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

// selectorsOf lists every way in which a request can name an identity.
func selectorsOf(identity emulator.AzureIdentity) []string {
	return []string{
		"&client_id=" + identity.ClientID, "&CLIENT%5fID=" + strings.ToUpper(identity.ClientID),
		"&object_id=" + identity.ObjectID, "&principal_id=" + identity.ObjectID,
		"&msi_res_id=" + url.QueryEscape(identity.ResourceID), "&mi_res_id=" + strings.ToUpper(identity.ResourceID),
	}
}

func fullyNamed(identity emulator.AzureIdentity) providers.AzureIdentity {
	named := managed(identity)
	named.ObjectID, named.ResourceID = identity.ObjectID, strings.ToLower(identity.ResourceID)
	return named
}

func TestAPodSelectsAmongItsOwnIdentities(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod(managed(web), fullyNamed(batch))
		p.get(vaultToken, header).isOf(web.ClientID)
		p.get(vaultToken+"&client_id=", "Metadata: True").isOf(web.ClientID)
		for _, selector := range selectorsOf(batch) {
			p.get(vaultToken+selector, header).isOf(batch.ClientID)
		}
		for _, selector := range selectorsOf(kubelet) {
			p.get(vaultToken+selector, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "invalid_request", web.ClientID)
		}
		p.get(vaultToken+"&object_id="+web.ObjectID, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "its objectId")
		wantCalls(t, &n.imds.Service, "", 2)
		for _, call := range n.imds.Calls() {
			if call.Params.Get("client_id") == "" {
				t.Errorf("%s has no selector", call.URI)
			}
		}
	})
}

func TestAnIdentityMayBeGrantedByAnyOfItsIDs(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.pod(providers.AzureIdentity{Via: providers.ViaManagedIdentity, ObjectID: web.ObjectID}).get(vaultToken, header).isOf(web.ClientID)
		n.pod(providers.AzureIdentity{Via: providers.ViaManagedIdentity, ResourceID: batch.ResourceID}).get(vaultToken, header).isOf(batch.ClientID)
		for _, broken := range []providers.AzureIdentity{{Via: providers.ViaManagedIdentity}, {}} {
			n.pod(broken).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused)
		}
		wantCalls(t, &n.imds.Service, emulator.AzureNodeClientID, 0)
	})
}

func TestATokenReplyCountsDownAndEchoesTheRequest(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod(fullyNamed(web))
		const resource = "https://Management.azure.com/"
		for _, age := range []int{0, 1, 3600} {
			time.Sleep(time.Duration(age) * time.Second)
			got := p.get(tokenFor+url.QueryEscape(resource)+"&object_id="+web.ObjectID, header)
			fields, claims := got.fields(), got.claims()
			for name, want := range map[string]string{
				"expires_in": strconv.FormatInt(claims.Expires-time.Now().Unix()-1, 10), "ext_expires_in": fields["expires_in"],
				"expires_on": strconv.FormatInt(claims.Expires, 10), "not_before": strconv.FormatInt(claims.IssuedAt, 10),
				"resource": resource, "token_type": "Bearer", "client_id": web.ClientID, "object_id": web.ObjectID,
			} {
				if fields[name] != want {
					t.Errorf("after %d s, %s is %q, want %q", age, name, fields[name], want)
				}
			}
			if d := got.Disclosure; claims.Audience != resource || d.Identity != web.ClientID || d.Resource != resource ||
				d.CredentialID == "" || strings.Contains(got.token(), d.CredentialID) {
				t.Errorf("the audience is %q and the disclosure %+v", claims.Audience, d)
			}
		}
		wantCalls(t, &n.imds.Service, "", 1)
		// azidentity's own cache would answer this with the token above.
		if got := p.get(tokenFor+strings.ToLower(resource), header).claims().Audience; got != strings.ToLower(resource) {
			t.Errorf("another spelling got the audience %q", got)
		}
	})
}

func TestTheResourcesListIsCheckedBeforeTheCache(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.pod(managed(web)).get(tokenFor+storage, header).ok()
		p := n.pod(managed(web, vault))
		p.get(vaultToken, header).ok()
		p.get(tokenFor+"https://VAULT.azure.net/", header).ok()
		for _, other := range []string{storage, vault + ".example", vault + "/x", vault + "//"} {
			p.get(tokenFor+other, header).refused(http.StatusBadRequest, providers.ReasonResourceNotAllowed, `add it to resources in the policy rule "shop"`)
		}
	})
}

func TestMalformedTokenRequestsNeverGoUpstream(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod(viaNode)
		for target, says := range map[string]string{
			tokenPath + "?api-version=2017-12-01&resource=" + vault: "api-version=2018-02-01",
			tokenFor:                                     "resource is missing",
			vaultToken + "+" + storage:                   "no space",
			vaultToken + "%0d%0a":                        "no space",
			vaultToken + "%zz":                           "escape",
			vaultToken + "&Resource=" + storage:          "twice",
			vaultToken + "&client_id=a&client_id=b":      "twice",
			vaultToken + "&mi_res_id=a&msi_res_id=b":     "twice",
			vaultToken + "&client_id=a&object_id=b":      "both client_id and object_id",
			vaultToken + "&client_id=%20" + web.ClientID: "not an id",
		} {
			p.get(target, header).refused(http.StatusBadRequest, providers.ReasonBadRequest, says)
		}
		p.get(vaultToken+strings.Repeat("a", 512), header).refused(http.StatusBadRequest, providers.ReasonLimit, "512")
		p.get(vaultToken+"&client_id="+strings.Repeat("a", 513), header).refused(http.StatusBadRequest, providers.ReasonLimit, "512")
		p.send(http.MethodPost, vaultToken, "", header).refused(http.StatusMethodNotAllowed, providers.ReasonBadRequest)
		wantCalls(t, &n.imds.Service, "", 0)
	})
}

func TestProbesAreAnsweredAtOnce(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		unknown, tokenless := n.pod(), n.pod(managed(web))
		unknown.Refusal = providers.Refuse(providers.ReasonUnknownCaller, http.StatusServiceUnavailable, "unknown")
		tokenless.Grant.Tokenless = true
		start := time.Now()
		for _, p := range []*pod{unknown, tokenless, n.pod(managed(web))} {
			p.get(tokenPath).refused(http.StatusBadRequest, providers.ReasonProbe, "Required metadata header not specified")
			p.get(tokenPath+"?api-version=2018-02-01").refused(http.StatusBadRequest, providers.ReasonProbe)
			for _, headers := range [][]string{nil, {header}} {
				p.get("/metadata/identity/getplatformmetadata?cred-api-version=2.0", headers...).refused(http.StatusNotFound, providers.ReasonProbe)
				p.send(http.MethodPost, "/metadata/identity/issuecredential", "", headers...).refused(http.StatusNotFound, providers.ReasonProbe)
			}
			p.send(http.MethodPut, "/latest/api/token", "").refused(http.StatusNotFound, providers.ReasonProbe)
			for _, path := range []string{"/", "/latest/meta-data/", "/computeMetadata/v1/", providers.AzureAppServicePath} {
				p.get(path).refused(http.StatusNotFound, providers.ReasonProbe)
			}
			p.get(vaultToken, "User-Agent: azsdk-python-identity/1.26.0").refused(http.StatusBadRequest, providers.ReasonProbe)
		}
		if waited := time.Since(start); waited > 0 {
			t.Errorf("the probes waited %v", waited)
		}
		wantCalls(t, &n.imds.Service, "", 0)
	})
}

func TestTokensKeepTheGuardAgainstForgedRequests(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		p := n.pod(managed(web))
		got := p.get(vaultToken)
		got.refused(http.StatusBadRequest, providers.ReasonTokenRequired, "curl -H Metadata:true 'http://169.254.169.254/", "tokenlessCredentials")
		p.get(strings.Split(string(got.Body), "'")[1], header).isOf(web.ClientID)

		p.get(vaultToken, "Metadata: false").refused(http.StatusBadRequest, providers.ReasonTokenRequired)
		p.get(vaultToken, header, "X-Forwarded-For: 127.0.0.1, 203.0.113.9").refused(http.StatusBadRequest, providers.ReasonTokenRequired, "X-Forwarded-For")
		p.get(vaultToken, header, "X-Forwarded-For: "+p.Addr().String()+", 127.0.0.6", "X-Envoy-Attempt-Count: 1").isOf(web.ClientID)
		p.Grant.Tokenless = true
		p.get(vaultToken).isOf(web.ClientID)
		p.get(vaultToken+"&resource=x").refused(http.StatusBadRequest, providers.ReasonBadRequest, "twice")
	})
}

func TestRefusalsOnTheTokenPathHaveTheStatusesThatSDKsNeed(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod()
		p.get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonNoIdentity, "shop/api-", "clientId")
		p.Grant.NoIdentity = providers.Refuse(providers.ReasonNoConsent, http.StatusNotFound, "the policy's own words")
		p.get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonNoConsent, "the policy's own words")

		for from, want := range map[int]int{0: 400, 401: 400, 403: 400, 404: 400, 410: 400, 414: 400, 429: 429, 500: 503, 502: 503, 503: 503, 504: 503} {
			p.Refusal = &providers.Refusal{Reason: providers.ReasonLimit, Status: from, Message: "because", RetryAfter: time.Hour}
			got := p.get(vaultToken, header)
			got.refused(want, providers.ReasonLimit, "because")
			if wait := got.Header.Get("Retry-After"); wait != "" {
				t.Errorf("%d has Retry-After %q", from, wait)
			}
			// The server refuses a flood before the provider has seen the request.
			for path, want := range map[string]int{tokenPath: 400, "/metadata/identity/getplatformmetadata": 404} {
				if got := n.Render(&http.Request{URL: &url.URL{Path: path}}, p.Refusal).Status; got != want {
					t.Errorf("a probe of %s refused with %d gets %d, want %d", path, from, got, want)
				}
			}
		}
	})
}

func TestViaNodeGivesWhatTheNodeWouldGet(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod(viaNode, managed(web))
		p.Grant.AzureReserved = []providers.AzureIdentity{managed(web), managed(batch)}
		got := p.get(vaultToken, header)
		if got.isOf(emulator.AzureNodeClientID); got.Disclosure.Identity != "node" {
			t.Errorf("the disclosure is %+v", got.Disclosure)
		}
		for _, selector := range selectorsOf(kubelet) {
			p.get(vaultToken+selector, header).isOf(kubelet.ClientID)
		}
		p.get(vaultToken+"&client_id="+web.ClientID, header).isOf(web.ClientID)
		for _, call := range n.imds.Calls() {
			if call.Params.Has("mi_res_id") || call.Params.Has("principal_id") {
				t.Errorf("%s has a spelling that some services ignore", call.URI)
			}
		}
	})
}

func TestViaNodeNeverReachesAReservedIdentity(t *testing.T) {
	for name, reserved := range map[string]providers.AzureIdentity{
		"client id": {ClientID: web.ClientID}, "object id": {ObjectID: web.ObjectID}, "resource id": {ResourceID: strings.ToLower(web.ResourceID)},
	} {
		t.Run("reserved by "+name, func(t *testing.T) {
			onNode(t, func(_ *testing.T, n *node) {
				// With one identity attached, it is also what no selector gives.
				for _, selector := range append(selectorsOf(web), "") {
					p := n.pod(viaNode)
					p.Grant.AzureReserved = []providers.AzureIdentity{managed(batch), reserved}
					p.get(vaultToken+selector, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "reserved")
					n.pod(viaNode).get(vaultToken+selector, header).isOf(web.ClientID)
					p.get(vaultToken+selector, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "reserved")

					p = n.pod(viaNode)
					p.Grant.AzureAllReserved = providers.Refuse(providers.ReasonOtherIdentity, http.StatusBadRequest, "a file is broken")
					p.get(vaultToken+selector, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "broken")
				}
			}, func(s *setup) {
				s.machine = emulator.AzureConfig{NoSystemIdentity: true, Identities: []emulator.AzureIdentity{web}}
			})
		})
	}
}

func opaqueToken(fields string) emulator.Fault {
	return emulator.Fault{Body: fmt.Sprintf(`{"access_token":"opaque","token_type":"Bearer","expires_in":"3600"%s}`, fields)}
}

func TestViaNodeWithholdsATokenThatCouldBeAnyones(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		p := n.pod(viaNode)
		p.Grant.AzureReserved = []providers.AzureIdentity{managed(web)}
		n.imds.Inject(opaqueToken(""))
		p.get(tokenFor+"api://a&object_id="+web.ObjectID, header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "does not say whose")
		n.imds.Inject(opaqueToken(`,"client_id":"` + web.ClientID + `"`))
		p.get(tokenFor+"api://b", header).refused(http.StatusBadRequest, providers.ReasonOtherIdentity, "reserved")
		n.imds.Inject(opaqueToken(`,"client_id":"` + kubelet.ClientID + `"`))
		p.get(tokenFor+"api://c", header).ok()
	})
}

func TestATokenOfAnotherIdentityIsWithheld(t *testing.T) {
	t.Run("the service ignores the selector", func(t *testing.T) {
		onNode(t, func(_ *testing.T, n *node) {
			n.pod(managed(web)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "another identity")
			n.pod(viaNode).get(vaultToken+"&object_id="+web.ObjectID, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused)
		}, func(s *setup) {
			s.intercept = func(r *http.Request) { r.URL.RawQuery = "api-version=2018-02-01&resource=" + vault }
		})
	})
	t.Run("the reply's client id hides the token's", func(t *testing.T) {
		onNode(t, func(_ *testing.T, n *node) {
			nodes := n.pod(viaNode).get(vaultToken, header).ok()
			n.imds.Inject(emulator.Fault{Body: strings.ReplaceAll(nodes, emulator.AzureNodeClientID, web.ClientID)})
			n.pod(managed(web)).get(vaultToken, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "another identity")
		})
	})
	t.Run("the rule mixes the ids of two", func(t *testing.T) {
		onNode(t, func(_ *testing.T, n *node) {
			n.pod(managed(web)).get(vaultToken, header).ok()
			mixed := managed(web)
			mixed.ObjectID = batch.ObjectID
			n.pod(mixed).get(vaultToken+"&object_id="+batch.ObjectID, header).refused(http.StatusBadRequest, providers.ReasonCredentialRefused, "its objectId is not")
		})
	})
}

func TestTheAppServiceFormNeedsItsOwnHeader(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		const target = providers.AzureAppServicePath + "?api-version=2019-08-01&resource=" + vault
		p := n.pod(managed(web), fullyNamed(batch))
		p.get(target, "X-IDENTITY-HEADER: sesame").isOf(web.ClientID)
		p.get(target+"&mi_res_id="+batch.ResourceID, "X-IDENTITY-HEADER: sesame").isOf(batch.ClientID)
		for _, wrong := range []string{header, "X-IDENTITY-HEADER: ", "X-IDENTITY-HEADER: sesam"} {
			p.get(target, wrong).refused(http.StatusBadRequest, providers.ReasonTokenRequired, "IDENTITY_HEADER")
		}
	}, func(s *setup) { s.config.Azure.AppServiceHeader = "sesame" })
}
