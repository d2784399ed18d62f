package azure

import (
	"context"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// The service allows a VM 5 metadata requests a second, and 20 token requests
// with 5 at once. What is left over here is for the node's own agents.
var (
	metadataLimits = upstream.Limits{PerSecond: 3, Burst: 2, BorrowAfter: 2 * time.Second}
	identityLimits = upstream.Limits{PerSecond: 10, Burst: 5, InFlight: 4}
)

// imds is the real metadata service.
type imds struct {
	// base is nil where the platform has none.
	base   *url.URL
	client *http.Client
}

// call sends a request that holds nothing of a pod's but checked values. It is
// a POST if there is a body.
func (s *imds) call(ctx context.Context, path string, params url.Values, body string) (*upstream.Reply, error) {
	target := s.base.JoinPath(path)
	target.RawQuery = params.Encode()
	method := http.MethodGet
	if body != "" {
		method = http.MethodPost
	}
	request, err := http.NewRequestWithContext(ctx, method, target.String(), strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Metadata", "true")
	if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	return upstream.Read(s.client.Do(request)) //nolint:bodyclose // Read closes it
}
