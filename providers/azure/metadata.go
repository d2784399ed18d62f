package azure

import (
	"context"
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
	// maxVersions is more than the service has, so only an upstream that accepts
	// anything can reach it.
	maxVersions = 128
)

// read is every input of one metadata call.
type read struct {
	path string
	// version is empty for a malformed one, for which the service lists its newest.
	version string
	text    bool
	nonce   string
	body    string
	// serial, if set, makes the call unique, so that its answer is never reused.
	serial uint64
}

// fetched is the instance document, or else a reply to pass on.
type fetched struct {
	document *document
	reply    *providers.Reply
}

// metadata caches all that is not a token. One cache holds it all, so that a
// pod has one share of upstream calls however it varies its requests.
type metadata struct {
	service *imds
	cache   *cache.Cache[read, fetched]
	serial  atomic.Uint64

	mu sync.RWMutex
	// latest holds each api-version's newest document, for its static fields.
	latest map[string]*document
}

func newMetadata(service *imds) *metadata {
	m := &metadata{service: service, latest: map[string]*document{}}
	m.cache = cache.New(cache.Config[read, fetched]{
		Fetch:        m.fetch,
		Timeout:      eventsTimeout,
		Wait:         metadataTimeout + time.Second,
		FailureTTL:   time.Second,
		TransientTTL: transientTTL,
		Size:         1024,
		PerCaller:    16,
		CallerRate:   2,
		CallerBurst:  3,
		// One may be the first call for events, which takes minutes.
		CallerInFlight: 2,
	})
	return m
}

func (m *metadata) get(ctx context.Context, call read, asker *providers.Caller) (fetched, *providers.Refusal) {
	if m.service.base == nil {
		return fetched{}, providers.Refuse(providers.ReasonForbiddenPath, http.StatusNotFound,
			"there is no metadata service behind this proxy, so it serves tokens only")
	}
	result, err := m.cache.Get(ctx, call, asker)
	if err != nil {
		return fetched{}, upstream.Failure(err, providers.ReasonUpstreamUnavailable, "the metadata")
	}
	return result, nil
}

// instance returns the instance document. For a static field any copy will do.
func (m *metadata) instance(ctx context.Context, version string, static bool, asker *providers.Caller) (fetched, *providers.Refusal) {
	if static {
		m.mu.RLock()
		known := m.latest[version]
		m.mu.RUnlock()
		if known != nil {
			return fetched{document: known}, nil
		}
	}
	return m.get(ctx, read{path: instancePath, version: version}, asker)
}

func (m *metadata) fetch(ctx context.Context, call read) (cache.Item[fetched], error) {
	var item cache.Item[fetched]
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

	contentType := got.Header.Get("Content-Type")
	if contentType == "" {
		contentType = contentJSON
	}
	item.Value.reply = newReply(got.Status, contentType, got.Body)
	switch row := classify(call.method(), call.path); {
	case !ok:
	case row.class == paths.Sensitive:
		item.Value.reply.Disclosure = &providers.Disclosure{Path: call.path}
	case row.class == paths.Static, row.class == paths.Identity:
		item.Expires = time.Time{}
	}
	return item, nil
}

func (r *read) method() string {
	if r.body != "" {
		return http.MethodPost
	}
	return http.MethodGet
}

func (m *metadata) call(ctx context.Context, call read) (*upstream.Reply, error) {
	if call.path != eventsPath {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, metadataTimeout)
		defer cancel()
	}
	// Federation cannot start before the node's cloud is known.
	if call.path == instancePath && call.version == discoveryVersion && m.known() == nil {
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

func (m *metadata) known() *document {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.latest[discoveryVersion]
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
