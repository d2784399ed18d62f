package azure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/imds-proxy/imds-proxy/internal/share"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	discoveryVersion = "2021-02-01"
	metadataTimeout  = 5 * time.Second
	// eventsTimeout is long enough for the first call for scheduled events, which turns them on.
	eventsTimeout = 150 * time.Second
	// maxVersions bounds the documents that are kept. The real service has fewer api-versions.
	maxVersions = 128
)

// The service allows a VM 5 metadata requests a second, and 20 token requests a second, of which 5
// may be in flight at once. These limits leave some of that to the node's own agents.
var (
	metadataLimits = upstream.Limits{PerSecond: 3, Burst: 2, BorrowAfter: 2 * time.Second}
	identityLimits = upstream.Limits{PerSecond: 10, Burst: 5, InFlight: 4}
)

// metadataKey holds every input of one metadata call.
type metadataKey struct {
	path string
	// version is empty if the request's api-version was malformed. The service then lists its newest
	// versions.
	version string
	text    bool
	nonce   string
	body    string
	// serial, if set, makes the call unique, so that its answer is never reused.
	serial uint64
}

func (k *metadataKey) method() string {
	if k.body != "" {
		return http.MethodPost
	}
	return http.MethodGet
}

// metadataValue is the instance document, or else a reply to pass on.
type metadataValue struct {
	document *document
	reply    *providers.Reply
}

// metadata caches everything but tokens. It uses a single cache, so that a pod has one
// share of upstream calls however it varies its requests.
type metadata struct {
	service *upstream.Client // has no URL where the platform has no metadata service
	cache   *cache.Cache[metadataKey, metadataValue]
	serial  atomic.Uint64
	// latest holds each api-version's newest document, for its static fields.
	latest *lru.Cache[string, *document]
}

func newMetadata(cfg providers.Config) *metadata {
	m := &metadata{service: upstream.Metadata(cfg, metadataLimits)}
	m.latest, _ = lru.New[string, *document](maxVersions) // it fails only for a size of zero
	m.cache = cache.New(m.fetch, cache.Config{
		Timeout:      eventsTimeout,
		Wait:         metadataTimeout + time.Second,
		FailureTTL:   time.Second,
		TransientTTL: transientTTL,
		Size:         1024,
		PerCaller:    16,
		// One of a pod's two calls may be the first call for scheduled events, which takes minutes.
		Caller: share.Limit{PerSecond: 2, Burst: 3, InFlight: 2},
		Tenant: share.Limit{InFlight: 3},
	})
	return m
}

// machine returns the document that describes the virtual machine. It is nil where there is no service.
func (m *metadata) machine(ctx context.Context) (*document, error) {
	if m.service.URL == nil {
		return nil, nil
	}
	result, refusal := m.instance(ctx, discoveryVersion, true, nil)
	switch {
	case refusal != nil:
		return nil, refusal
	case result.document == nil:
		return nil, fmt.Errorf("%s answered %d for %s; if this is not an Azure machine, set --provider", m.service.URL.Redacted(), result.reply.Status, instancePath)
	}
	return result.document, nil
}

// updating reports whether the service answered the latest attempt at discovery with 410.
func (m *metadata) updating() bool {
	refusal, ok := errors.AsType[*providers.Refusal](m.cache.State(metadataKey{path: instancePath, version: discoveryVersion}).Err)
	return ok && refusal.Status == http.StatusGone
}

// instance returns the instance document. For a static field, a copy of any age will do.
func (m *metadata) instance(ctx context.Context, version string, static bool, caller *providers.Caller) (metadataValue, *providers.Refusal) {
	if known, ok := m.latest.Peek(version); ok && static {
		return metadataValue{document: known}, nil
	}
	return m.get(ctx, metadataKey{path: instancePath, version: version}, caller)
}

func (m *metadata) get(ctx context.Context, call metadataKey, caller *providers.Caller) (metadataValue, *providers.Refusal) {
	if m.service.URL == nil {
		return metadataValue{}, providers.Refuse(providers.ReasonForbiddenPath, http.StatusNotFound,
			"there is no metadata service behind this proxy, so it serves tokens only")
	}
	result, err := m.cache.Get(ctx, call, caller)
	return result, upstream.Failure(err, providers.Clip(call.path))
}

func (m *metadata) fetch(ctx context.Context, call metadataKey) (item cache.Item[metadataValue], err error) {
	got := m.call(ctx, call)
	if got.Transient() || got.Status/100 != 2 && got.Status/100 != 4 {
		return item, unavailable(got)
	}

	item.Expires, item.Bytes = time.Now().Add(paths.ChangingTTL), len(got.Body)
	ok := got.Status/100 == 2
	if ok && call.path == instancePath {
		if item.Value.document, err = parseDocument(got.Body); err != nil {
			return item, fmt.Errorf("the node's metadata service sent an instance document that cannot be read: %w", err)
		}
		m.latest.Add(call.version, item.Value.document)
		return item, nil
	}

	item.Value.reply = providers.NewReply(got.Status, cmp.Or(got.Header.Get("Content-Type"), contentJSON), got.Body)
	switch row := classify(call.method(), call.path); {
	case !ok:
	case row.class == paths.Sensitive:
		item.Value.reply.Disclosure = &providers.Disclosure{Path: call.path}
	case row.class == paths.Static, row.class == paths.Identity:
		item.Expires = time.Time{}
	}
	return item, nil
}

func (m *metadata) call(ctx context.Context, call metadataKey) *upstream.Result {
	if call.path != eventsPath {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, metadataTimeout)
		defer cancel()
	}
	// Federation cannot start before the node's cloud is known.
	if call.path == instancePath && call.version == discoveryVersion && !m.latest.Contains(discoveryVersion) {
		ctx = upstream.Urgent(ctx)
	}
	params := url.Values{}
	if call.version != "" {
		params.Set("api-version", call.version)
	}
	if call.text {
		params.Set("format", "text")
	}
	if call.nonce != "" {
		params.Set("nonce", call.nonce)
	}
	return m.service.Call(ctx, call.path, params.Encode(), metadataHeader(), call.body)
}

// metadataHeader returns the header that the service wants on every call.
func metadataHeader() http.Header { return http.Header{"Metadata": {"true"}} }
