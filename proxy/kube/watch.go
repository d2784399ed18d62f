package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/rest"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

// Each of these durations is stretched at random to up to twice its length, so that the nodes of a
// fleet never act in step.
const (
	// streamDuration is how long the server is asked to keep a stream of events open.
	streamDuration = 30 * time.Minute
	// silenceTimeout is how long the server may send nothing. It normally sends a
	// bookmark about once a minute.
	silenceTimeout = 4 * time.Minute
	// missingCRDInterval is how often a CRD that is not installed is looked for.
	missingCRDInterval = 200 * time.Second
)

func jitter(d time.Duration) time.Duration { return d + rand.N(d) }

// backoffReset is how long a watch must work before its back-off starts again from the shortest delay.
const backoffReset = 10 * time.Second

var (
	watchBackoff = lifecycle.Backoff{First: 500 * time.Millisecond, Max: 30 * time.Second}

	errReopen     = errors.New("the watch was asked to reconnect")
	errSilent     = errors.New("the API server sent nothing for too long")
	errEndedEarly = errors.New("the API server ended the watch early")
	errNoAnswer   = fmt.Errorf("the API server did not answer in %s", requestTimeout)
)

type objectName struct{ namespace, name string }

// watch keeps a copy of the objects at a path. Wire is the type into which an object is
// decoded, and Kept is the part of the object that stays in memory. The functions keep,
// changed and report are called one at a time.
//
// It is not client-go's Reflector, which links 400 KB more, cannot be told to
// reconnect, and resumes after a refused connection without a new list.
type watch[Wire interface{ meta() Meta }, Kept any] struct {
	client *Client
	path   string
	// tenant is the namespace for whose pods the objects are watched, if there is one.
	tenant string
	// field and value, if set, select the objects.
	field, value string
	// optionalCRD makes a CRD that is not installed count as an empty list.
	optionalCRD bool
	// reopen asks for a new request now, because an event seems to be missing.
	reopen <-chan struct{}

	// keep returns what to keep of an object, or false to treat the object as deleted.
	keep func(Wire) (Kept, bool)
	// changed gets all the objects after each list and each event. It must not retain the map.
	changed func(map[objectName]Kept)
	// report gets each failure, and nil whenever a stream opens.
	report func(error)

	objects map[objectName]Kept
	// version is the resource version of objects.
	version string
}

// run lists and watches until ctx ends. It retries after every failure.
func (w *watch[Wire, Kept]) run(ctx context.Context) {
	w.version = "0" // any state that the server has in its cache
	for failures := 0; ; failures++ {
		err := w.list(ctx)
		if err == nil {
			listed := time.Now()
			if err = w.follow(ctx); time.Since(listed) > backoffReset && !errors.Is(err, errNoAnswer) {
				failures = 0
			}
		}
		if ctx.Err() != nil {
			return
		}
		delay := watchBackoff.Delay(failures + 1)
		switch {
		case errors.Is(err, errSilent), errors.Is(err, errEndedEarly), isExpired(err):
			// These errors happen in a healthy cluster too, and the next list catches up.
		case w.optionalCRD && apierrors.IsNotFound(err):
			w.changed(nil)
			w.report(nil)
			delay = jitter(missingCRDInterval)
		default:
			w.report(fmt.Errorf("watch %s: %w", w.path, err))
			retryAfter, _ := apierrors.SuggestsClientDelay(err)
			delay += min(time.Duration(retryAfter)*time.Second, watchBackoff.Max)
		}
		select {
		case <-ctx.Done():
		case <-time.After(delay):
		case <-w.reopen:
		}
	}
}

// list replaces the objects with a state that is no older than the last state. Otherwise a lagging
// server could bring back a deleted pod or a revoked annotation. If the server's etcd was restored,
// it has no state that is new enough, and is asked for its latest.
func (w *watch[Wire, Kept]) list(ctx context.Context) error {
	objects := map[objectName]Kept{}
	meta, err := readList(ctx, w.request(ctx), func(object Wire) { w.put(objects, object) })
	if w.version != "" && (isExpired(err) || apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)) {
		w.version = ""
		return w.list(ctx)
	}
	if err != nil {
		return err
	}
	w.objects, w.version = objects, meta.ResourceVersion
	w.changed(objects)
	return nil
}

// follow applies events until something interrupts them. It resumes from the last version only
// after a stream that ended as planned, or that Reopen ended. Any other end needs a new list,
// because etcd may have been restored meanwhile. The server would then accept a watch from a
// version that it has not reached, and withhold all events up to that version.
func (w *watch[Wire, Kept]) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timeout := jitter(silenceTimeout)
	silence := time.AfterFunc(timeout, func() { cancel(errSilent) })
	defer silence.Stop()
	for {
		err := w.stream(ctx, func() { silence.Reset(timeout) })
		if err != nil && !errors.Is(err, errReopen) {
			return err
		}
	}
}

// stream reads one watch request to its end, and returns nil if it lasted as long as planned.
func (w *watch[Wire, Kept]) stream(ctx context.Context, gotEvent func()) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	request := w.request(ctx)
	duration, start := jitter(streamDuration).Truncate(time.Second), time.Now()
	noAnswer := time.AfterFunc(requestTimeout, func() { cancel(errNoAnswer) })
	body, err := request.Param("watch", "true").Param("allowWatchBookmarks", "true").
		Param("timeoutSeconds", strconv.Itoa(int(duration.Seconds()))).Stream(ctx)
	noAnswer.Stop()
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer body.Close()
	w.report(nil)
	if w.reopen != nil {
		go func() {
			select {
			case <-w.reopen:
				cancel(errReopen)
			case <-ctx.Done():
			}
		}()
	}

	for decoder := json.NewDecoder(body); err == nil; {
		var event watchEvent
		if err = decoder.Decode(&event); err == nil {
			gotEvent()
			err = w.apply(event)
		}
	}
	switch {
	case ctx.Err() != nil: // a cancelled stream may end as if the server had closed it
		return context.Cause(ctx)
	case !errors.Is(err, io.EOF):
		return err
	case time.Since(start) < duration:
		return errEndedEarly
	}
	return nil
}

type watchEvent struct {
	Type   string          `json:"type"`
	Object json.RawMessage `json:"object"`
}

func (w *watch[Wire, Kept]) apply(event watchEvent) error {
	if event.Type == "ERROR" {
		var failure apierrors.StatusError
		if err := json.Unmarshal(event.Object, &failure.ErrStatus); err != nil {
			return err
		}
		return &failure
	}
	var object Wire
	if err := json.Unmarshal(event.Object, &object); err != nil {
		return err
	}
	meta := object.meta()
	w.version = cmp.Or(meta.ResourceVersion, w.version)
	if event.Type == "BOOKMARK" {
		return nil
	}
	delete(w.objects, objectName{meta.Namespace, meta.Name})
	if event.Type != "DELETED" {
		w.put(w.objects, object)
	}
	w.changed(w.objects)
	return nil
}

func (w *watch[Wire, Kept]) put(objects map[objectName]Kept, object Wire) {
	if kept, ok := w.keep(object); ok {
		meta := object.meta()
		objects[objectName{meta.Namespace, meta.Name}] = kept
	}
}

// request returns the watch's next request. For a tenant's watch, it first waits for the tenant's turn.
func (w *watch[Wire, Kept]) request(ctx context.Context) *rest.Request {
	request := w.client.rest.Get().AbsPath(w.path).MaxRetries(0)
	if w.tenant != "" {
		_ = w.client.dependencyTurns.Wait(ctx, w.tenant) // if ctx has ended, the request fails too
		request.Throttle(nil)
	}
	if w.field != "" {
		request.Param("fieldSelector", fields.OneTermEqualSelector(w.field, w.value).String())
	}
	if w.version != "" {
		request.Param("resourceVersion", w.version)
	}
	return request
}

func isExpired(err error) bool { return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) }
