package azure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

const (
	discoveryVersion = "2021-02-01"
	metadataTimeout  = 5 * time.Second
	// eventsTimeout covers the first call, which turns scheduled events on.
	eventsTimeout = 150 * time.Second
	// maxVersions bounds the documents that are kept. The real service has fewer api-versions.
	maxVersions = 128
)

// The service allows a VM 5 metadata requests a second, and 20 token requests
// with 5 at once. These limits leave some of that to the node's own agents.
var (
	metadataLimits = upstream.Limits{PerSecond: 3, Burst: 2, BorrowAfter: 2 * time.Second}
	identityLimits = upstream.Limits{PerSecond: 10, Burst: 5, InFlight: 4}
)

// metadataKey is every input of one metadata call.
type metadataKey struct {
	path string
	// version is empty if the request's was malformed. The service then lists its newest versions.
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
	service imds
	cache   *cache.Cache[metadataKey, metadataValue]
	serial  atomic.Uint64

	mu sync.RWMutex
	// latest holds each api-version's newest document, for its static fields.
	latest map[string]*document
}

func newMetadata(service imds) *metadata {
	m := &metadata{service: service, latest: map[string]*document{}}
	m.cache = cache.New(cache.Config[metadataKey, metadataValue]{
		Fetch:        m.fetch,
		Timeout:      eventsTimeout,
		Wait:         metadataTimeout + time.Second,
		FailureTTL:   time.Second,
		TransientTTL: transientTTL,
		Size:         1024,
		PerCaller:    16,
		CallerRate:   2,
		CallerBurst:  3,
		// One of the two may be the first call for scheduled events, which takes minutes.
		CallerInFlight: 2,
	})
	return m
}

// machine is what the instance document says of the virtual machine.
type machine struct {
	environment, location       string
	subscription, resourceGroup string
	name                        string
	// scaleSet is set where identities belong to the set, not to the machine.
	scaleSet string
}

// machine describes the virtual machine. It is empty where there is no service.
func (m *metadata) machine(ctx context.Context) (machine, error) {
	if m.service.base == nil {
		return machine{}, nil
	}
	result, refusal := m.instance(ctx, discoveryVersion, true, nil)
	if refusal != nil {
		return machine{}, refusal
	}
	doc := result.document
	if doc == nil {
		return machine{}, fmt.Errorf("%s answered %d for %s; if this is not an Azure machine, set --provider",
			m.service.base.Redacted(), result.reply.Status, instancePath)
	}
	vm := machine{
		environment:   doc.compute("azEnvironment"),
		location:      doc.compute("location"),
		subscription:  doc.compute("subscriptionId"),
		resourceGroup: doc.compute("resourceGroupName"),
		name:          doc.compute("name"),
		scaleSet:      doc.compute("vmScaleSetName"),
	}
	// A member of a flexible scale set is an ordinary machine.
	if strings.Contains(strings.ToLower(doc.compute("resourceId")), "/microsoft.compute/virtualmachines/") {
		vm.scaleSet = ""
	}
	return vm, nil
}

// updating reports whether the service answered the latest attempt at discovery with 410.
func (m *metadata) updating() bool {
	refusal, ok := errors.AsType[*providers.Refusal](m.cache.State(metadataKey{path: instancePath, version: discoveryVersion}).Err)
	return ok && refusal.Status == http.StatusGone
}

// instance returns the instance document. For a static field, a copy of any age will do.
func (m *metadata) instance(ctx context.Context, version string, static bool, caller *providers.Caller) (metadataValue, *providers.Refusal) {
	if static {
		if known := m.known(version); known != nil {
			return metadataValue{document: known}, nil
		}
	}
	return m.get(ctx, metadataKey{path: instancePath, version: version}, caller)
}

func (m *metadata) get(ctx context.Context, call metadataKey, caller *providers.Caller) (metadataValue, *providers.Refusal) {
	if m.service.base == nil {
		return metadataValue{}, providers.Refuse(providers.ReasonForbiddenPath, http.StatusNotFound,
			"there is no metadata service behind this proxy, so it serves tokens only")
	}
	result, err := m.cache.Get(ctx, call, caller)
	if err != nil {
		return metadataValue{}, upstream.Failure(err, providers.ReasonUpstreamUnavailable, "the metadata")
	}
	return result, nil
}

func (m *metadata) fetch(ctx context.Context, call metadataKey) (cache.Item[metadataValue], error) {
	var item cache.Item[metadataValue]
	got, err := m.call(ctx, call)
	switch {
	case err != nil:
		return item, upstream.Unreachable(providers.ReasonUpstreamUnavailable, imdsName, err)
	case got.Transient() || got.Status/100 != 2 && got.Status/100 != 4:
		return item, unavailable(providers.ReasonUpstreamUnavailable, got)
	}

	item.Expires = time.Now().Add(paths.ChangingTTL)
	ok := got.Status/100 == 2
	if ok && call.path == instancePath {
		if item.Value.document, err = parseDocument(got.Body); err != nil {
			return item, providers.Refuse(providers.ReasonUpstreamUnavailable, http.StatusServiceUnavailable,
				"the metadata service sent an instance document that cannot be read: %v", err)
		}
		m.remember(call.version, item.Value.document)
		return item, nil
	}

	item.Value.reply = newReply(got.Status, cmp.Or(got.Header.Get("Content-Type"), contentJSON), got.Body)
	switch row := classify(call.method(), call.path); {
	case !ok:
	case row.class == paths.Sensitive:
		item.Value.reply.Disclosure = &providers.Disclosure{Path: call.path}
	case row.class == paths.Static, row.class == paths.Identity:
		item.Expires = time.Time{}
	}
	return item, nil
}

func (m *metadata) call(ctx context.Context, call metadataKey) (*upstream.Reply, error) {
	if call.path != eventsPath {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, metadataTimeout)
		defer cancel()
	}
	// Federation cannot start before the node's cloud is known.
	if call.path == instancePath && call.version == discoveryVersion && m.known(discoveryVersion) == nil {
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
	return m.service.call(ctx, call.path, params, call.body)
}

func (m *metadata) remember(version string, doc *document) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.latest[version] != nil || len(m.latest) < maxVersions || version == discoveryVersion {
		m.latest[version] = doc
	}
}

func (m *metadata) known(version string) *document {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.latest[version]
}

// imds is the real metadata service.
type imds struct {
	// base is nil where the platform has no metadata service.
	base   *url.URL
	client *http.Client
}

// call sends a new request, so that nothing of a pod's request goes upstream but checked
// values. It is a POST if there is a body.
func (s imds) call(ctx context.Context, path string, params url.Values, body string) (*upstream.Reply, error) {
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
	if method == http.MethodPost {
		request.Header.Set("Content-Type", "application/json")
	}
	return upstream.Read(s.client.Do(request)) //nolint:bodyclose // Read closes it
}
