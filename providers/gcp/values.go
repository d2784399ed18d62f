package gcp

import (
	"cmp"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// maxWatch bounds wait_for_change, so that no watch holds up an upgrade. Clients ask again.
const maxWatch = 5 * time.Second

// value is what a path holds, other than a token.
type value struct {
	text string
	json []byte
	// isDirectory refuses recursive=true, whose reply would describe a machine.
	isDirectory bool
}

func scalar(text string) value { return value{text: text, json: encode(text)} }

func list(items ...string) value {
	return value{text: strings.Join(items, "\n") + "\n", json: encode(items)}
}

func directory(names ...string) value {
	v := list(names...)
	v.isDirectory = true
	return v
}

// answerProject serves what is the same for every pod.
func (p *provider) answerProject(r *http.Request, peer providers.Peer, path string) (*providers.Reply, *providers.Refusal) {
	var v value
	switch path {
	case "/":
		return textReply("computeMetadata/\n"), nil
	case root:
		v = directory("v1/")
	case v1:
		v = directory("instance/", "project/", "universe/")
	case v1 + "/instance":
		v = directory("service-accounts/")
	case v1 + "/project":
		v = directory("numeric-project-id", "project-id")
	case v1 + "/project/numeric-project-id":
		v = value{text: p.pool.projectNumber, json: []byte(p.pool.projectNumber)}
	case v1 + "/project/project-id":
		if v = scalar(p.cfg.GCP.ProjectID); v.text == "" {
			return nil, providers.Refuse(providers.ReasonProbe, http.StatusNotFound, "the project's id is not known").
				WithFix("set --gcp-project-id on the proxy, or GOOGLE_CLOUD_PROJECT in the pod")
		}
	case v1 + "/universe":
		v = directory("universe-domain")
	case v1 + "/universe/universe-domain":
		v = scalar("googleapis.com")
	default:
		return nil, noMachine(r)
	}
	query, refusal := checkRequest(r, peer)
	if refusal != nil {
		return nil, refusal
	}
	return answerValue(r, query, v)
}

// answerAccount describes the caller's own service account.
func (p *provider) answerAccount(r *http.Request, query url.Values, identity *providers.GCPIdentity, item string) (*providers.Reply, *providers.Refusal) {
	var v value
	switch item {
	case "":
		if v = list("aliases", "email", "identity", "scopes", "token"); isTrue(query, "recursive") {
			v = value{json: encode(struct {
				Aliases []string `json:"aliases"`
				Email   string   `json:"email"`
				Scopes  []string `json:"scopes"`
			}{[]string{"default"}, p.email(identity), []string{defaultScope}})}
		}
	case "aliases":
		v = value{text: "default", json: list("default").json}
	case "email":
		v = scalar(p.email(identity))
	case "scopes":
		v = list(defaultScope)
	default:
		return nil, noMachine(r)
	}
	return answerValue(r, query, v)
}

// email makes up an address for direct access, in the form that GKE uses. gcloud needs an
// address that has no slash.
func (p *provider) email(identity *providers.GCPIdentity) string {
	return cmp.Or(identity.ServiceAccount, p.pool.id+".svc.id.goog")
}

func answerValue(r *http.Request, query url.Values, v value) (*providers.Reply, *providers.Refusal) {
	if v.isDirectory && isTrue(query, "recursive") {
		return nil, noMachine(r)
	}
	reply := textReply(v.text)
	if v.text == "" || query.Get("alt") == "json" {
		reply = jsonReply(json.RawMessage(v.json))
	}
	etag := fmt.Sprintf("%08x", crc32.ChecksumIEEE(v.json))
	reply.Header.Set("Etag", etag)
	// Go's client watches in a loop with no delay, and would spin on a quick answer.
	if isTrue(query, "wait_for_change") && cmp.Or(query.Get("last_etag"), etag) == etag {
		wait := maxWatch
		if seconds, err := strconv.ParseUint(query.Get("timeout_sec"), 10, 16); err == nil {
			wait = min(wait, time.Duration(seconds)*time.Second)
		}
		select {
		case <-time.After(wait):
		case <-r.Context().Done():
		}
	}
	return reply, nil
}

// isTrue accepts Python's True as well.
func isTrue(query url.Values, name string) bool { return strings.EqualFold(query.Get(name), "true") }

// noMachine answers an agent that would take the node for one of Google's.
func noMachine(r *http.Request) *providers.Refusal {
	return providers.Refuse(providers.ReasonProbe, http.StatusNotFound,
		"this node is not on Google, so only the pod's service account and the project are served, and not %q", providers.Clip(r.URL.RequestURI()))
}
