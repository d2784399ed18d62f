package azure

import (
	"bufio"
	"encoding/json"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
)

// FuzzPath sends any request target from a pod that may read unlisted paths,
// the widest way upstream that is not meant to give away the node's secrets.
func FuzzPath(f *testing.F) {
	for _, seed := range []string{
		vaultToken, instancePath + version, `/METADATA\identity//oauth2/./token/?api-version=2018-02-01&resource=` + vault,
		"/metadata/x/..%2fidentity/oauth2/token?api-version=2018-02-01&resource=" + vault, "http://host/metadata/instance/compute/%75serData" + version + "&format=text",
		"/metadata/%2561ttested/document" + version, "/metadata/instance./compute" + version, "/metadata/in%C5%BFtance" + version, "*", "/metadata/attested;a/document" + version,
	} {
		f.Add(seed)
	}
	n := newNode(f)
	f.Fuzz(func(t *testing.T, target string) {
		r, err := http.ReadRequest(bufio.NewReader(strings.NewReader("GET " + target + " HTTP/1.1\r\nHost: h\r\n" + header + "\r\n\r\n")))
		if err != nil {
			return
		}
		defer n.imds.ResetCalls()
		p := n.pod(managed(web))
		p.Grant.AllowGroups = []providers.PathGroup{providers.GroupUnlisted}
		reply, refusal := p.Ask(n, r)
		if refusal != nil {
			if reply = n.Render(r, refusal); !json.Valid(reply.Body) {
				t.Errorf("the refusal is not JSON: %s", reply.Body)
			}
		}
		for _, secret := range n.imds.Secrets() {
			if strings.Contains(secret, emulator.NodeSecret) && strings.Contains(string(reply.Body), secret) {
				t.Errorf("%q got %s", target, reply.Body)
			}
		}
	})
}

// FuzzQuery has net/url judge every query that both accept.
func FuzzQuery(f *testing.F) {
	for _, seed := range []string{
		"", "api-version=2018-02-01&resource=https%3A%2F%2Fvault.azure.net&client_id=a", "RESOURCE=a+b&%6di_res_id=/x", "resource=a&resource=b",
		"client_id=&object_id=b", "a=%zz&&=&resource", "resource=a;client_id=b",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		q, refusal := parseQuery(raw)
		if refusal != nil {
			return
		}
		if q.checkToken() == nil && (len(strings.Fields(q.resource)) != 1 || url.QueryEscape(q.version) != q.version) {
			t.Errorf("%q passes as %+v", raw, q)
		}
		values, err := url.ParseQuery(raw)
		if err != nil {
			return
		}
		for key, got := range map[string]string{"api-version": q.version, "resource": q.resource, "format": q.format, "client_id": q.selector.ID} {
			if want := values[key]; len(want) > 1 || len(want) == 1 && want[0] != "" && want[0] != got {
				t.Errorf("%q gives %s=%q, want %q", raw, key, got, want)
			}
		}
	})
}

// FuzzDocument checks that whatever is accepted is shown as JSON, without the
// parts that are closed.
func FuzzDocument(f *testing.F) {
	for _, seed := range []string{`{"compute":{"USERDATA":"x","a":[1,{"b":null}]},"network":{}}`, `{"compute":[]}`, `{"compute":{"":{"":""}}}`, `[]`, `{"compute":`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		doc, err := parseDocument(body)
		if err != nil {
			return
		}
		shown := doc.reply(view{element: doc.root, hidden: hiddenFrom(&providers.Grant{})})
		again, err := parseDocument(shown.Body)
		if err != nil || !json.Valid(shown.Body) || again.find(userDataPath) != nil || shown.Disclosure != nil {
			t.Errorf("%s is shown as %s: %v", body, shown.Body, err)
		}
	})
}
