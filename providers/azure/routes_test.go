package azure

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

var everyGroup = []providers.PathGroup{
	providers.GroupUserData, providers.GroupPublicKeys, providers.GroupSignedIdentity, providers.GroupApproveEvents, providers.GroupUnlisted,
}

func TestEveryElementOfTheInstanceReadsAsTheServiceGivesIt(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.imds.SetCompute("tags", `a:<b>&"ü";c:\`)
		p := n.pod()
		p.Grant.AllowGroups = everyGroup
		direct := func(target string) *httptest.ResponseRecorder {
			r, recorder := httptest.NewRequest(http.MethodGet, target, nil), httptest.NewRecorder()
			r.Header.Set("Metadata", "true")
			n.imds.ServeHTTP(recorder, r)
			return recorder
		}
		visited := 0
		for paths := []string{instancePath + "/"}; len(paths) > 0; paths = paths[1:] {
			path := paths[0]
			visited++
			text := direct(path + version + "&format=text").Body.String()
			if got := p.get(path + version + "&format=text").ok(); got != text {
				t.Errorf("%s as text is %q, want %q", path, got, text)
			}
			got, want := p.get(path+version), direct(path+version)
			if got.Status != want.Code {
				t.Errorf("%s as JSON has the status %d, want %d", path, got.Status, want.Code)
			}
			if !strings.HasSuffix(path, "/") {
				continue
			}
			var gotJSON, wantJSON any
			if json.Unmarshal(got.Body, &gotJSON) != nil || json.Unmarshal(want.Body.Bytes(), &wantJSON) != nil || !reflect.DeepEqual(gotJSON, wantJSON) {
				t.Errorf("%s is %s, want %s", path, got.Body, want.Body)
			}
			for _, name := range strings.Fields(text) {
				paths = append(paths, path+name)
			}
		}
		if visited < 60 {
			t.Errorf("only %d elements were compared", visited)
		}
		if got := p.get(computePath + "/nothing" + version); got.Status != http.StatusNotFound {
			t.Errorf("an element that does not exist got %d", got.Status)
		}
	})
}

func TestSensitiveFieldsAreLeftOutOfParentsAndListings(t *testing.T) {
	for _, test := range []struct {
		name  string
		grant providers.Grant
		shown []string
	}{
		{name: "by default"},
		{"user-data", providers.Grant{AllowGroups: []providers.PathGroup{providers.GroupUserData}}, []string{"userData", "customData"}},
		{"public-keys", providers.Grant{AllowGroups: []providers.PathGroup{providers.GroupPublicKeys}}, []string{"publicKeys"}},
		{"an exact path in any case", providers.Grant{AllowPaths: []string{"/metadata/instance/compute/USERDATA/"}}, []string{"userData"}},
		{"unlisted opens no listed path", providers.Grant{AllowGroups: []providers.PathGroup{providers.GroupUnlisted}}, nil},
	} {
		t.Run(test.name, func(t *testing.T) {
			onNode(t, func(t *testing.T, n *node) {
				// Its replies are cached first, and must not be the ones reused.
				trusted := n.pod()
				trusted.Grant.AllowGroups = everyGroup
				p := n.pod()
				p.Grant = test.grant
				for _, field := range []string{"userData", "customData", "publicKeys"} {
					shown := strings.Contains(strings.Join(test.shown, " "), field)
					for _, parent := range []string{instancePath + version, computePath + version, computePath + version + "&format=text"} {
						trusted.get(parent).ok()
						if got := p.get(parent); strings.Contains(got.ok(), field) != shown || !strings.Contains(got.ok(), "vmId") {
							t.Errorf("%s should show %s: %v; got %s", parent, field, shown, got.Body)
						}
					}
					got := p.get(computePath + "/" + field + version + "&format=text")
					if !shown {
						got.refused(http.StatusNotFound, providers.ReasonSensitivePath, "add allowPaths: [")
					} else if got.ok(); got.Disclosure == nil || got.Disclosure.Path != computePath+"/"+field {
						t.Errorf("%s has the disclosure %+v", field, got.Disclosure)
					}
				}
				if got := p.get(instancePath + version); (got.Disclosure != nil) != (test.shown != nil) {
					t.Errorf("the whole document has the disclosure %+v", got.Disclosure)
				}
			})
		})
	}
}

func TestANewSectionOfTheInstanceIsClosed(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.imds.Inject(emulator.Fault{Body: `{"compute":{"n":1.50,"b":true,"z":null},"vault":{"key":"NODESECRET"}}`})
		p := n.pod()
		if got, want := p.get(instancePath+version).ok(), `{"compute":{"n":1.50,"b":true,"z":null}}`; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		p.get(instancePath+"/vault/key"+version).refused(http.StatusNotFound, providers.ReasonSensitivePath, `["/metadata/instance/vault/key"]`)
	})
}

func TestOnlyTheMetadataHeaderAndKnownParametersGoUpstream(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod(managed(web))
		for _, target := range []string{"/METADATA/Instance" + version, versionsPath + "?", "/metadata/LoadBalancer" + version, vaultToken} {
			p.get(target+"&bypass_cache=true&authority=pod&xms_cc=pod", header, "X-Request-Id: pod", "User-Agent: pod", "X-Forwarded-For: "+p.Addr().String()).ok()
		}
		wantCalls(t, &n.imds.Service, "", 4)
		for _, call := range n.imds.Calls() {
			if sent := fmt.Sprint(call.URI, call.Header); call.Header.Get("Metadata") != "true" || len(call.Header) != 1 ||
				strings.Contains(sent, "pod") || strings.Contains(sent, "bypass") || !strings.HasPrefix(call.URI, call.Path) {
				t.Errorf("the service saw %s", sent)
			}
		}
	})
}

func TestStaticPathsCostOneCallAndOutliveAnOutage(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod()
		for range 1000 {
			p.get(computePath + "/vmId" + version + "&format=text").ok()
			p.get(versionsPath).ok()
			time.Sleep(time.Second)
		}
		wantCalls(t, &n.imds.Service, "instance", 1)
		wantCalls(t, &n.imds.Service, "versions", 1)

		for _, fault := range []emulator.Fault{{Status: 410}, {Status: 429}, {Status: 500}, {Nonsense: true}, {Body: "{}"}, {Delay: time.Hour}} {
			time.Sleep(time.Minute)
			n.imds.Inject(fault)
			status := http.StatusServiceUnavailable
			if fault.Status == http.StatusGone {
				status = http.StatusGone
			}
			p.get(instancePath+version).refused(status, providers.ReasonUpstreamUnavailable, "the node's metadata service")
			if got := p.get(computePath + "/location" + version + "&format=text").ok(); got != emulator.AzureLocation {
				t.Errorf("under %+v the location is %q", fault, got)
			}
		}
	})
}

func TestChangesArriveWithinASecond(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		const events = eventsPath + "?api-version=2020-07-01"
		p := n.pod()
		for range 20 {
			n.pod().get(events).ok()
			n.pod().get(computePath + "/tags" + version + "&format=text").ok()
		}
		wantCalls(t, &n.imds.Service, "", 2)
		id := n.imds.ScheduleEvent("Preempt")
		n.imds.SetCompute("tags", "new:yes")
		time.Sleep(time.Second)
		if got := p.get(events).ok(); !strings.Contains(got, id) {
			t.Errorf("the notice is not in %s", got)
		}
		if got := p.get(computePath + "/tags" + version + "&format=text").ok(); got != "new:yes" {
			t.Errorf("the tags are %q", got)
		}
	})
}

func TestTheSlowFirstCallForEventsIsSeenThrough(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.imds.Inject(emulator.Fault{Path: "scheduledevents", Delay: 2 * time.Minute, Times: 1})
		p := n.pod()
		for p.get(eventsPath+"?api-version=2020-07-01").Status == http.StatusServiceUnavailable {
			p.get(instancePath + version).ok()
		}
		if first := n.imds.Calls()[0]; first.Status != http.StatusOK {
			t.Errorf("the call that turns events on was abandoned: %+v", first)
		}
	})
}

func TestApprovingAnEventNeedsItsGroup(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		const events = eventsPath + "?api-version=2020-07-01"
		approval := `{"DocumentIncarnation":"1","StartRequests":[{"EventId":"` + n.imds.ScheduleEvent("Reboot") + `"}]}`
		p := n.pod()
		p.send(http.MethodPost, events, approval).refused(http.StatusNotFound, providers.ReasonSensitivePath, `allowPaths: [approve-events] to the policy rule "shop"`)
		p.Grant.AllowGroups = []providers.PathGroup{providers.GroupApproveEvents}
		for _, bad := range []string{"", "{}", `{"StartRequests":[{}]}`, approval + "x"} {
			p.send(http.MethodPost, events, bad).refused(http.StatusBadRequest, providers.ReasonBadRequest, "StartRequests")
		}
		p.send(http.MethodPost, events, strings.Repeat(" ", maxApprovalBody)+approval).refused(http.StatusRequestEntityTooLarge, providers.ReasonLimit, "16384")
		wantCalls(t, &n.imds.Service, "", 0)

		if got := p.send(http.MethodPost, events, approval); got.Status != http.StatusOK || got.Disclosure == nil {
			t.Errorf("the approval got %+v", got.Reply)
		}
		if got := p.get(events); !strings.Contains(got.ok(), "Started") || got.Disclosure != nil {
			t.Errorf("the events are %s, with the disclosure %v", got.Body, got.Disclosure)
		}
	})
}

func TestTheAttestedDocumentIsNeverReused(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		const target = attestedPath + version + "&nonce=1234567890"
		p := n.pod()
		p.get(target).refused(http.StatusNotFound, providers.ReasonSensitivePath, "signed-identity")
		p.Grant.AllowGroups = []providers.PathGroup{providers.GroupSignedIdentity}
		first, second := p.get(target), p.get(target)
		if first.ok() == second.ok() || !strings.Contains(first.ok(), "1234567890") || first.Disclosure == nil {
			t.Errorf("got %s, then %s", first.Body, second.Body)
		}
		p.get(target+"%0a").refused(http.StatusBadRequest, providers.ReasonBadRequest, "nonce")
	})
}

func TestUnlistedPathsGoUpstreamOnlyWhenOpened(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		const path = "/metadata/THIM/amd/certification"
		p := n.pod()
		p.get(path).refused(http.StatusNotFound, providers.ReasonSensitivePath, `allowPaths: ["`+path+`"]`)
		wantCalls(t, &n.imds.Service, "", 0)

		n.imds.Inject(emulator.Fault{Body: "certificate"})
		p.Grant.AllowPaths = []string{path}
		if got := p.get(path); got.ok() != "certificate" || got.Disclosure == nil || n.imds.Calls()[0].URI != path {
			t.Errorf("got %+v after %+v", got.Reply, n.imds.Calls())
		}
		p.get(path+"/more").refused(http.StatusNotFound, providers.ReasonSensitivePath)
	})
}

func TestNoGrantOpensTheNodesOtherCredentials(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod(viaNode)
		p.Grant.AllowGroups = everyGroup
		for _, path := range []string{
			"/metadata/identity", "/metadata/identity/oauth2", tokenPath + "/x", "/metadata/IDENTITY/new", "/metadata/v2/identity/oauth2/token",
			"/metadata/latest/instance/compute/userData", attestedPath + "/signature", "/metadata", "/metadata/attested/",
		} {
			p.Grant.AllowPaths = []string{path}
			p.get(path+version, header).refused(http.StatusNotFound, providers.ReasonForbiddenPath)
		}
		for _, path := range []string{"/metadata/identity./oauth2/token", "/metadata/%2569dentity/info", "/metadata/identity;x/info", "/metadata/identi~1/info", "/metadata/%C4%B1dentity"} {
			p.get(path+version, header).refused(http.StatusBadRequest, providers.ReasonBadRequest)
		}
		wantCalls(t, &n.imds.Service, "", 0)
	})
}

func TestMalformedMetadataRequestsAreToldWhatWorks(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		p := n.pod()
		for _, query := range []string{"", "?api-version=latest", "?api-version=1", "?api-version=2099-01-01"} {
			if got := p.get(instancePath + query); got.Status != http.StatusBadRequest || !strings.Contains(string(got.Body), "newest-versions") {
				t.Errorf("%q got %d %s", query, got.Status, got.Body)
			}
		}
		wantCalls(t, &n.imds.Service, "", 2)
		p.get(computePath+"/vmId"+version).refused(http.StatusBadRequest, providers.ReasonBadRequest, "format=text")
		p.get(computePath+version+"&format=xml").refused(http.StatusBadRequest, providers.ReasonBadRequest, "format=json")
		p.get(computePath+version+"&API%2dversion=2021-02-01").refused(http.StatusBadRequest, providers.ReasonBadRequest, "twice")
		p.send(http.MethodPut, computePath+version, "").refused(http.StatusMethodNotAllowed, providers.ReasonBadRequest, "use GET")
	})
}

func TestADeniedPodGetsNoMetadata(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.pod().get(instancePath + version).ok()
		p := n.pod()
		p.Refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "denied")
		for _, path := range []string{instancePath, computePath + "/vmId", versionsPath, eventsPath, infoPath} {
			p.get(path+version).refused(http.StatusForbidden, providers.ReasonDenied)
		}
	})
}

func TestIdentityInfoGivesThePodsTenant(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		elsewhere := federated(app)
		elsewhere.TenantID = batch.ObjectID
		for tenant, identity := range map[string]providers.AzureIdentity{elsewhere.TenantID: elsewhere, emulator.AzureTenantID: managed(web)} {
			if got := n.pod(identity).get(infoPath + version).fields()["tenantId"]; got != tenant {
				t.Errorf("%+v has the tenant %q, want %q", identity, got, tenant)
			}
		}
		n.pod().get(infoPath+version).refused(http.StatusBadRequest, providers.ReasonNoIdentity)
	})
}
