package providers

import (
	"context"
	"net/http"
	"net/netip"
)

// Client is the sender of one request.
type Client interface {
	// ID tells this sender from every other, before it is known who it is. It stays
	// the same across restarts of the proxy.
	ID() string
	// Has reports whether an address is one of the sender's own.
	Has(addr netip.Addr) bool
	// Identify says who is calling and what it may have. It refuses a denied
	// caller, and waits briefly for an unknown one, so a provider calls it for
	// everything but what must be answered at once.
	Identify(ctx context.Context) (*Access, *Refusal)
}

// Reply is an answer to a pod. It never changes once made, so a provider may
// keep one and return it for many requests.
type Reply struct {
	Status int
	// Header has canonical keys. The server adds Content-Length.
	Header http.Header
	Body   []byte
	// Disclosure is set when the reply belongs in the audit log.
	Disclosure *Disclosure
}

// Disclosure describes a credential or a sensitive path that a reply holds.
type Disclosure struct {
	// Path is the sensitive path; it is empty for a credential.
	Path string
	// Identity is the role's ARN, the client id, or "node".
	Identity string
	// Resource is the audience of an Azure token.
	Resource string
	// CredentialID tells one credential from its successor and is no secret:
	// the access key id on AWS, a digest of the token on Azure.
	CredentialID string
}
