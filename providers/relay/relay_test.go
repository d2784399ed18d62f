package relay

import (
	"fmt"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const hetzner = "/hetzner/v1/metadata/"

var credentialPaths = []string{
	"/latest/api/token", "/latest/meta-data/iam/", "/latest/meta-data/iam/security-credentials/node", "/2009-04-04/meta-data/IAM/info",
	"/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance", "/ec2/latest/meta-data/iam/security-credentials-extended/",
	"/latest/meta-data/ram/security-credentials/node", "/latest/meta-data/cam/service-role-security-credentials/node",
	"/volcstack/latest/iam/security_credentials/node", "/openstack/latest/securitykey", "/openstack/latest/password",
	"/metadata/identity/oauth2/token", "/Metadata/Identity/info", "/metadata/identity.json", "/metadata/identity:x/info",
	"/computeMetadata/v1/instance/service-accounts/default/token", "/computeMetadata/v1beta1/instance/service-accounts/default/identity",
	"/0.1/meta-data/service-accounts/default/acquire", "/computeMetadata/v1/instance/attributes/kube-env",
	"/opc/v1/identity/key.pem", "/opc/v2/identity/", "/opc/v2/", "/opc",
}

// node is a provider before a native service that answers with what it was asked.
type node struct {
	*provider
	t      testing.TB
	answer http.HandlerFunc

	mu   sync.Mutex
	seen []*http.Request
}

func newNode(t testing.TB) *node {
	n := &node{t: t, answer: func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.URL.RequestURI()) }}
	native := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n.mu.Lock()
		n.seen = append(n.seen, r)
		n.mu.Unlock()
		n.answer(w, r)
	})
	made, _ := newProvider(providers.Config{Upstream: providertest.Upstream(), Transport: &providertest.Network{Metadata: native}})
	n.provider = made.(*provider)
	t.Cleanup(n.Close)
	return n
}

func podWith(prefixes ...string) *providertest.Pod {
	return providertest.NewPod(providers.Grant{Rule: "driver", RelayPaths: prefixes})
}

func (n *node) get(pod *providertest.Pod, target string, headers ...string) providertest.Answer {
	return pod.Send(n.t, n, providertest.Request(http.MethodGet, target, "", headers...))
}

func (n *node) wantRefusal(got providertest.Answer, status int, reason providers.Reason, says string) {
	n.t.Helper()
	if got.Refusal == nil || got.Status != status || got.Refusal.Reason != reason || !strings.Contains(string(got.Body), says) {
		n.t.Errorf("got %d %s (%#v), want %d %s with %q", got.Status, got.Body, got.Refusal, status, reason, says)
	}
}

func (n *node) wantCalls(want int) {
	n.t.Helper()
	if len(n.seen) != want {
		n.t.Errorf("%d upstream calls, want %d", len(n.seen), want)
	}
}

func TestAPrefixOpensWholeSegmentsInOneSpelling(t *testing.T) {
	for target, want := range map[string]string{
		hetzner + "instance-id": hetzner + "instance-id",
		hetzner:                 hetzner,
		"/hetzner/v1/metadata":  "/hetzner/v1/metadata",
		"/hetzner//v1/./metadata/x/../%68ostname": hetzner + "hostname",
		hetzner + "x?recursive=true&format=text":  hetzner + "x?format=text",
		"/hetzner/v1/metadata-private":            "",
		"/hetzner/v1/metadata.json":               "",
		"/hetzner/v1/":                            "",
		"/hetzner/v1/METADATA/instance-id":        "",
		hetzner + "../userdata":                   "",
		hetzner + "%2e%2e%2fuserdata":             "",
		hetzner + "%252e%252e/userdata":           "",
		hetzner + "..%5cuserdata":                 "",
		hetzner + "..;/userdata":                  "",
		hetzner + ".../userdata":                  "",
		hetzner + "..%20/userdata":                "",
		hetzner + "x%3frecursive=true":            "",
		hetzner + "%ef%bc%8e%ef%bc%8e/userdata":   "",
		hetzner + strings.Repeat("x", maxPath):    "",
	} {
		for _, prefix := range []string{hetzner, strings.TrimSuffix(hetzner, "/")} {
			n := newNode(t)
			switch got := n.get(podWith("/other", prefix), target); {
			case want == "":
				if got.Status != http.StatusNotFound || !strings.Contains(string(got.Body), "relayPaths") || len(n.seen) > 0 {
					t.Errorf("%s: got %d %s", target, got.Status, got.Body)
				}
			case string(got.Body) != want || got.Disclosure == nil:
				t.Errorf("%s went up as %s with the disclosure %v, want %s", target, got.Body, got.Disclosure, want)
			}
		}
	}
}

func TestWhatStorageDriversReadIsRelayed(t *testing.T) {
	n := newNode(t)
	for _, target := range []string{
		"/metadata/v1.json", "/metadata/v1/id", "/openstack/latest/meta_data.json", "/opc/v2/instance/", hetzner + "availability-zone",
		"/latest/meta-data/instance-id", "/latest/dynamic/instance-identity/document",
	} {
		if got := n.get(podWith(target), target); string(got.Body) != target {
			t.Errorf("%s: got %d %s", target, got.Status, got.Body)
		}
	}
}

func TestNoPrefixOpensTheNodesCredentials(t *testing.T) {
	n := newNode(t)
	for _, target := range credentialPaths {
		if got := n.get(podWith("/", target), target); got.Refusal == nil || !strings.Contains(string(got.Body), "credentials") {
			t.Errorf("%s: got %d %s", target, got.Status, got.Body)
		}
	}
	n.wantCalls(0)
}

func TestUserDataIsOpenedOnlyByAPrefixThatNamesIt(t *testing.T) {
	for _, target := range []string{
		"/metadata/v1/user-data", "/metadata/v1/vendor-data", "/hetzner/v1/userdata", hetzner + "vendor_data", "/latest/User-Data/",
		"/openstack/latest/user_data", "/openstack/latest/vendor_data2.json",
		"/opc/v2/instance/metadata/user_data", "/opc/v2/instance/metadata/bootstrap-kubelet-conf",
	} {
		n, parent := newNode(t), path.Dir(path.Clean(target))
		if got := n.get(podWith(parent), target); got.Status != http.StatusNotFound || !strings.Contains(string(got.Body), "names it") {
			t.Errorf("%s under %s: got %d %s", target, parent, got.Status, got.Body)
		}
		n.wantCalls(0)
		if got := n.get(podWith(parent, target), target); string(got.Body) != target {
			t.Errorf("%s by its name: got %d %s", target, got.Status, got.Body)
		}
	}
}

func TestOnlyAGrantedGETIsRelayedEvenWhenItIsCached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, driver, target := newNode(t), podWith(hetzner), hetzner+"instance-id"
		n.get(driver, target)
		n.get(podWith(hetzner), target)
		n.wantRefusal(n.get(podWith(), target), 404, providers.ReasonSensitivePath, `add relayPaths: ["`+target+`"] to the policy rule "driver"`)
		n.wantRefusal(n.get(podWith(""), target), 404, providers.ReasonSensitivePath, "relayPaths")
		for name, value := range map[string]string{"X-Forwarded-For": "192.0.2.1", "Forwarded": "for=192.0.2.1", "X-Forwarded-Host": "example.com"} {
			n.wantRefusal(n.get(driver, target, name+": "+value), 403, providers.ReasonBadRequest, name)
		}
		n.wantRefusal(n.get(driver, target, "Accept: "+strings.Repeat("x", maxValue+1)), 431, providers.ReasonLimit, "Accept")
		n.wantRefusal(n.get(driver, target+"?format=a%26recursive"), 400, providers.ReasonBadRequest, "format")
		for _, method := range []string{http.MethodPost, http.MethodPut, http.MethodHead, http.MethodDelete} {
			n.wantRefusal(driver.Send(t, n, providertest.Request(method, target, "")), 405, providers.ReasonBadRequest, "GET only")
		}
		driver.Refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "denied")
		n.wantRefusal(n.get(driver, target), 403, providers.ReasonDenied, "denied")
		n.wantCalls(1)
		time.Sleep(time.Second)
		n.get(podWith(hetzner), target)
		n.wantCalls(2)
	})
}

func TestTheNativeGuardIsKeptAndNoOtherHeaderCrosses(t *testing.T) {
	n, pod := newNode(t), podWith("/opc/v2/instance")
	n.answer = func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Metadata-Flavor", "Google")
		w.Header().Set("Content-Type", "application/json")
		if r.Header.Get("Authorization") != "Bearer Oracle" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}
	got := n.get(pod, "/opc/v2/instance/", "Authorization: Bearer Oracle", "X-Instance-ID: other", "X-Aws-Ec2-Metadata-Token: ours", "X-Original-URL: /opc/v2/identity/")
	if got.Status != http.StatusOK || len(n.seen[0].Header) != 1 || fmt.Sprint(got.Header) != "map[Content-Type:[application/json]]" {
		t.Errorf("sent %v, and got %d %v", n.seen[0].Header, got.Status, got.Header)
	}
	if got := n.get(pod, "/opc/v2/instance/"); got.Status != http.StatusUnauthorized {
		t.Errorf("without the guard: %d", got.Status)
	}
}

func TestARedirectLeadsBackToTheProxy(t *testing.T) {
	n := newNode(t)
	n.answer = func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "http://imds.invalid/hetzner/v1/userdata/", http.StatusMovedPermanently)
	}
	if got := n.get(podWith(hetzner), hetzner); got.Status != http.StatusMovedPermanently || got.Header.Get("Location") != "/hetzner/v1/userdata/" {
		t.Errorf("got %d %v", got.Status, got.Header)
	}
	n.wantCalls(1)
}

func TestAFailingServiceIsRetryable(t *testing.T) {
	n := newNode(t)
	n.answer = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }
	n.wantRefusal(n.get(podWith(hetzner), hetzner), 503, providers.ReasonUpstreamUnavailable, "502")
}

func TestWithoutAnUpstreamNothingIsCalled(t *testing.T) {
	n := newNode(t)
	n.client.URL = nil
	n.wantRefusal(n.get(podWith(hetzner), hetzner), 404, providers.ReasonSensitivePath, "--upstream")
	if found, err := n.Discover(t.Context()); err != nil || found.Cloud != providers.None {
		t.Errorf("discovered %+v, %v", found, err)
	}
	n.wantCalls(0)
}

func TestProbesAreRefusedWithoutAskingWhoCalls(t *testing.T) {
	for probe, status := range map[string]int{
		"PUT /latest/api/token": 404, "GET /latest/meta-data/iam/security-credentials/": 404, "GET /latest/meta-data/placement/region": 404,
		"GET /metadata/identity/oauth2/token": 403, "GET /metadata/identity/getplatformmetadata": 404, "GET /metadata/instance": 404,
		"GET /": 404, "GET /computeMetadata/v1/instance": 404,
	} {
		n, stranger := newNode(t), podWith()
		n.client.URL, stranger.Refusal = nil, providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "it was asked who calls")
		method, target, _ := strings.Cut(probe, " ")
		r := providertest.Request(method, target, "")
		if _, refusal := n.AnswerAnonymous(r, stranger); refusal == nil {
			t.Errorf("%s waits for its caller", probe)
		}
		n.wantRefusal(stranger.Send(t, n, r), status, providers.ReasonProbe, "relayPaths")
	}
}

// leniently reads a path as the worst server would.
func leniently(sent string) string {
	for range 3 {
		if decoded, err := url.PathUnescape(sent); err == nil {
			sent = decoded
		}
	}
	sent = regexp.MustCompile(`(?s)[?#\x00].*`).ReplaceAllString(strings.ReplaceAll(sent, `\`, "/"), "")
	sent = path.Clean(regexp.MustCompile(`;[^/]*|\s`).ReplaceAllString(sent, ""))
	return regexp.MustCompile(`\.+/`).ReplaceAllString(sent+"/", "/")
}

func FuzzPath(f *testing.F) {
	for _, seed := range credentialPaths {
		for _, spelling := range []string{seed, hetzner + "../../.." + seed, strings.ReplaceAll(seed, "/", "./"), strings.ReplaceAll(seed, "/", ";x/"), "/" + url.PathEscape(seed)} {
			f.Add(spelling)
		}
	}
	for _, seed := range []string{"instance-id", "%2e%2e/userdata", `..\userdata`, "..;/userdata", ".. /userdata", "x?/../..", "/x//"} {
		f.Add(hetzner + seed)
	}
	secret := regexp.MustCompile(`(?i)/meta-data/(iam|identity-credentials)/|/api/token/|^/metadata/identity/|/service-accounts/|^/opc/v\d/identity/`)
	f.Fuzz(func(t *testing.T, sent string) {
		for _, prefix := range []string{hetzner, "/"} {
			n, r := newNode(t), providertest.Request(http.MethodGet, "/", "")
			r.URL.Path = sent
			if podWith(prefix).Send(t, n, r).Refusal != nil {
				n.wantCalls(0)
				continue
			}
			up := n.seen[0].URL
			if read := leniently(up.RequestURI()); up.Host != "imds.invalid" || !strings.HasPrefix(read, prefix) || secret.MatchString(read) {
				t.Errorf("under %s, %q went up as %s", prefix, sent, up)
			}
		}
	})
}
