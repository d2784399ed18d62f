package azure

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestTheProbeTellsAzureFromOthersAndFromNoAnswer(t *testing.T) {
	updating := emulator.NewAzure(emulator.AzureConfig{})
	updating.Inject(emulator.Fault{Status: http.StatusGone})
	for name, test := range map[string]struct {
		service        http.Handler
		azure, unknown bool
	}{
		"Azure":             {service: emulator.NewAzure(emulator.AzureConfig{}), azure: true},
		"AWS":               {service: emulator.NewAWS(emulator.AWSConfig{})},
		"200 to everything": {service: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})},
		"Azure, updating":   {service: updating, unknown: true},
	} {
		server := httptest.NewServer(test.service)
		azure, err := Cloud().Probe(t.Context(), &url.URL{Scheme: "http", Host: server.Listener.Addr().String()})
		server.Close()
		if azure != test.azure || (err != nil) != test.unknown {
			t.Errorf("%s: got %v, %v", name, azure, err)
		}
	}
}

// cachedRequests are the hot paths, with the allocations that each may make.
var cachedRequests = map[string]struct {
	target      string
	allocations float64
}{
	"token":         {vaultToken + "&client_id=" + web.ClientID, 0},
	"escaped token": {tokenFor + url.QueryEscape(vault), 1},
	"node token":    {vaultToken + "&client_id=" + kubelet.ClientID, 0},
	"instance":      {instancePath + version, 0},
	"static leaf":   {computePath + "/vmId" + version + "&format=text", 0},
	"events":        {eventsPath + "?api-version=2020-07-01", 0},
}

func cachedRequest(n *node, target string) func() {
	p := n.pod(managed(web, vault), viaNode)
	p.Grant.AzureReserved, p.Grant.AllowPaths = slices.Repeat([]providers.AzureIdentity{managed(batch)}, 1000), []string{attestedPath}
	r := httptest.NewRequest(http.MethodGet, target, nil)
	r.Header.Set("Metadata", "true")
	p.do(r).ok()
	return func() { _, _ = p.Ask(n, r) }
}

func TestCachedRequestsHardlyAllocate(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		for name, test := range cachedRequests {
			if got := testing.AllocsPerRun(100, cachedRequest(n, test.target)); got > test.allocations {
				t.Errorf("%s allocates %v times, want at most %v", name, got, test.allocations)
			}
		}
	})
}

func BenchmarkCachedRequests(b *testing.B) {
	for name, test := range cachedRequests {
		b.Run(name, func(b *testing.B) {
			answer := cachedRequest(newNode(b), test.target)
			b.ReportAllocs()
			for b.Loop() {
				answer()
			}
		})
	}
}
