package gcp

import (
	"encoding/json"
	"net/http"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// Requests carry this header as a guard, and clients believe no reply without it.
const flavorHeader, flavor = "Metadata-Flavor", "Google"

func newReply(contentType string, body []byte) *providers.Reply {
	return &providers.Reply{Status: http.StatusOK, Header: http.Header{"Content-Type": {contentType}, flavorHeader: {flavor}}, Body: body}
}

func textReply(text string) *providers.Reply { return newReply("application/text", []byte(text)) }

func jsonReply[T any](body T) *providers.Reply { return newReply("application/json", encode(body)) }

func encode[T any](body T) []byte {
	encoded, _ := json.Marshal(body) // strings and numbers cannot fail
	return encoded
}

// Render gives a lasting refusal the status that each path's clients need.
func (p *provider) Render(r *http.Request, refusal *providers.Refusal) *providers.Reply {
	reply := refusal.TextReply()
	reply.Header.Set(flavorHeader, flavor)
	switch _, item := cutAccount(paths.Clean(r.URL.Path)); {
	case reply.Status == http.StatusMethodNotAllowed:
		reply.Header.Set("Allow", http.MethodGet)
	case item == "token" && reply.Status == http.StatusNotFound:
		// Go's client drops the body of a 404, and with it the cause.
		reply.Status = http.StatusForbidden
	case item != "token" && reply.Status == http.StatusForbidden && refusal.Reason != providers.ReasonTokenRequired:
		// gcloud crashes on a 403 for the email or an ID token.
		reply.Status = http.StatusNotFound
	}
	return reply
}
