package azure

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

func TestDocumentsAreLaidOutAsTheServices(t *testing.T) {
	numbers := regexp.MustCompile(`"\d+"`)
	onNode(t, func(t *testing.T, n *node) {
		identity := managed(web)
		identity.ObjectID, identity.ResourceID, identity.TenantID = web.ObjectID, web.ResourceID, emulator.AzureTenantID
		p := n.pod(identity)
		p.Grant.AllowGroups = []providers.PathGroup{providers.GroupUserData, providers.GroupPublicKeys}
		n.imds.SetCompute("tags", "owner:R&D <é>")
		for _, target := range []string{
			vaultToken + "&client_id=" + web.ClientID, vaultToken + "&object_id=" + web.ObjectID, vaultToken + "&msi_res_id=" + web.ResourceID,
			infoPath + version, instancePath + version, computePath + version + "&format=text", networkPath + "/interface" + version,
			computePath + "/absent" + version,
		} {
			direct := httptest.NewRecorder()
			n.imds.ServeHTTP(direct, providertest.Request(http.MethodGet, target, "", header))
			got := p.get(target, header)
			if got.Status != direct.Code || got.Header.Get("Content-Type") != direct.Header().Get("Content-Type") ||
				numbers.ReplaceAllString(string(got.Body), "N") != numbers.ReplaceAllString(direct.Body.String(), "N") {
				t.Errorf("%s\n got %d %s\nwant %d %s", target, got.Status, got.Body, direct.Code, direct.Body)
			}
		}
		if body := string(p.get(attestedPath + version).Body); !strings.HasPrefix(body, `{ "error": "`) || !strings.HasSuffix(body, `" }`) {
			t.Errorf("a refusal is laid out as %s", body)
		}
	})
}

func TestATokenNeedsNoAPIVersionAndProbesStillGet400(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		p := n.pod(managed(web))
		p.get(tokenPath+"?resource="+vault, header).isOf(web.ClientID)
		p.get(tokenPath+"?api-version=&resource="+vault, header).isOf(web.ClientID)
		for _, p.Grant.Tokenless = range []bool{false, true} {
			p.get(tokenPath).refused(http.StatusBadRequest, providers.ReasonProbe)
			p.get(tokenPath, header).refused(http.StatusBadRequest, providers.ReasonBadRequest, "resource")
			p.get(tokenPath+"?resource="+vault, "User-Agent: azsdk-python-identity/1.26.0").refused(http.StatusBadRequest, providers.ReasonProbe)
		}
	})
}

func TestTheProvisioningDataIsUserData(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		p := n.pod()
		p.Grant.AllowGroups = []providers.PathGroup{providers.GroupUnlisted}
		p.get("/metadata/reprovisiondata"+version).refused(http.StatusNotFound, providers.ReasonSensitivePath, "user-data")
		p.Grant.AllowGroups = []providers.PathGroup{providers.GroupUserData}
		p.get("/metadata/reprovisiondata" + version).ok()
	})
}

func TestAnErrorPageIsQuotedAsText(t *testing.T) {
	const page = "<!DOCTYPE html>\n<html><head><title>Blocked</title><style>h1 {color: red}</style></head>\n" +
		"<body><h1>Blocked</h1>\n<p>Rule 7 of R&amp;D&#39;s \x1b[2Jfirewall</p></body></html>"
	for _, status := range []int{http.StatusBadRequest, http.StatusForbidden, http.StatusBadGateway} {
		forEachSource(t, func(t *testing.T, p *pod, service *emulator.Service) {
			service.Inject(emulator.Fault{Path: "/token", Status: status, Body: page + strings.Repeat("<p>and so on</p> etc", 1000)})
			text := p.get(vaultToken, header).fields()["error_description"]
			if !strings.Contains(text, "Blocked Rule 7 of R&D's  [2Jfirewall") || strings.ContainsAny(text, "<\n\x1b") || len(text) > 1000 {
				t.Errorf("%d: %s", status, text)
			}
		})
	}
	onNode(t, func(_ *testing.T, n *node) {
		n.imds.Inject(emulator.Fault{Status: http.StatusInternalServerError, Body: page})
		n.pod().get(instancePath+version).refused(http.StatusServiceUnavailable, providers.ReasonUpstreamUnavailable, "Rule 7")
	})
}

// An agent reads two api-versions in a row, and waits 300 ms for each.
func TestReadsInARowGoAtOnceAndAFloodStaysInsideTheServicesLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := upstream.Metadata(providers.Config{Upstream: &url.URL{Scheme: "none"}}, metadataLimits)
		send := func() time.Time {
			client.Call(t.Context(), "/", "", metadataHeader(), "") // paced, then refused without a socket
			return time.Now()
		}
		send() // another pod's poll
		start := time.Now()
		send()
		if send().After(start) {
			t.Errorf("two reads took %v", time.Since(start))
		}

		time.Sleep(time.Minute)
		var sent []time.Time
		for i := range 300 {
			sent = append(sent, send())
			if i >= 5 && sent[i].Sub(sent[i-5]) < 1300*time.Millisecond || i == 4 && sent[i].Sub(sent[0]) < time.Second-time.Millisecond {
				t.Fatalf("call %d is too early, after %v", i, sent[i].Sub(sent[0]))
			}
			if seconds := sent[i].Sub(sent[0]).Seconds(); i > 2 && float64(i+1) > 3*seconds+2.01 {
				t.Fatalf("the flood is ahead of its rate: %d calls in %.2f s", i+1, seconds)
			}
		}
		if took := sent[299].Sub(sent[0]); took < 99*time.Second || took > 101*time.Second {
			t.Errorf("300 calls took %v", took)
		}
	})
}
