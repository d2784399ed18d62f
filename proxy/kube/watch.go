package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/url"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
)

// Every one of these is spread by jitter, so that a fleet never acts in step.
const (
	// watchLength is how long the server is asked to keep a watch open.
	watchLength = 45 * time.Minute
	// quietLimit is how long a watch may say nothing before it is reopened. The
	// server sends a bookmark about once a minute.
	quietLimit   = 6 * time.Minute
	firstBackoff = 500 * time.Millisecond
	maxBackoff   = 30 * time.Second
	// absentRetry is how often a kind that is not installed is looked for.
	absentRetry = 5 * time.Minute
)

// steady is how long a watch must last for earlier failures to be forgiven.
const steady = 10 * time.Second

var (
	errQuiet    = errors.New("the watch was quiet for too long")
	errNoAnswer = fmt.Errorf("the API server did not answer in %s", requestTimeout)
)

// Versioned is a struct that embeds Object.
type Versioned interface{ resourceVersion() string }

// Watch follows the objects at a path. Its functions are called one at a time,
// by Run.
type Watch[T Versioned] struct {
	Path string
	// Field and Value, if set, select the objects.
	Field, Value string
	// Optional makes a kind that is not installed an empty list.
	Optional bool
	// Reopen asks for a new connection now, because an event seems to be missing.
	Reopen <-chan struct{}

	// Trim, if set, cuts each object down as soon as it is decoded.
	Trim func(*T)
	// Replace gets the whole list: at the start, and whenever events were lost.
	Replace func([]T)
	Update  func(T)
	Delete  func(T)
	// Report gets each failure, and nil whenever the watch is open.
	Report func(error)

	// version is the newest state seen. No list may be older, or a lagging
	// server could bring back a deleted pod or a revoked annotation.
	version string
	listed  bool
	backoff time.Duration
	// unreachable is set while the server gives no answer of any kind.
	unreachable bool
}

// Run lists, then watches, until ctx ends. It outlasts every failure.
func (w *Watch[T]) Run(ctx context.Context, c *Client) {
	w.version = "0" // any state that the server has in its cache
	w.backoff = firstBackoff
	for {
		resumed := w.listed
		err := w.follow(ctx, c)
		if ctx.Err() != nil {
			return
		}
		if !errors.Is(err, errQuiet) && !w.pause(ctx, c, jitter(w.prepareRetry(err, resumed))) {
			return
		}
	}
}

// prepareRetry acts on how an attempt ended, and says how long the next should wait.
func (w *Watch[T]) prepareRetry(err error, resumed bool) time.Duration {
	delay := w.backoff
	w.backoff = min(2*w.backoff, maxBackoff)
	ahead := apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
	switch {
	case err == nil:
	case ahead || apierrors.IsResourceExpired(err) || apierrors.IsGone(err):
		if ahead || !w.listed {
			w.version = "" // the server cannot serve our version, as after a restore: take its latest
		}
		if w.listed = false; resumed {
			return firstBackoff // the usual end of an outage, and no new failure
		}
	case w.Optional && apierrors.IsNotFound(err):
		w.listed = false
		w.Replace(nil)
		w.Report(nil)
		return absentRetry
	default:
		var status apierrors.APIStatus
		w.unreachable = !errors.As(err, &status)
		w.Report(fmt.Errorf("watch %s: %w", w.Path, err))
		if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
			// Half as much again, since jitter may take a third off.
			return max(delay, min(time.Duration(seconds)*time.Second, maxBackoff)*3/2)
		}
	}
	return delay
}

// pause waits out a backoff, or less once another watch has found the server back.
func (w *Watch[T]) pause(ctx context.Context, c *Client, delay time.Duration) bool {
	var back <-chan struct{}
	if w.unreachable {
		c.mu.Lock()
		back = c.reachable
		c.mu.Unlock()
	}
	timer := time.NewTimer(delay)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return false
		case <-timer.C:
			return true
		case <-w.Reopen:
			return true
		case <-back:
			back, w.unreachable = nil, false
			timer.Reset(rand.N(time.Second))
		}
	}
}

func (c *Client) announceReachable() {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(c.reachable)
	c.reachable = make(chan struct{})
}

// jitter returns between two thirds and four thirds of d.
func jitter(d time.Duration) time.Duration { return d*2/3 + rand.N(d*2/3) }

func (w *Watch[T]) query() url.Values {
	query := url.Values{}
	if w.Field != "" {
		query.Set("fieldSelector", fields.OneTermEqualSelector(w.Field, w.Value).String())
	}
	if w.version != "" {
		query.Set("resourceVersion", w.version)
	}
	return query
}

// follow lists if it must, and reads one watch to its end.
func (w *Watch[T]) follow(ctx context.Context, c *Client) error {
	if !w.listed {
		items, meta, err := readList(ctx, c.get(w.Path, w.query()).MaxRetries(0), w.trim)
		if err != nil {
			return err
		}
		w.version, w.listed = meta.ResourceVersion, true
		w.Replace(items)
	}

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	noAnswer := time.AfterFunc(requestTimeout, func() { cancel(errNoAnswer) })
	body, err := c.get(w.Path, w.query()).MaxRetries(0).
		Param("watch", "true").Param("allowWatchBookmarks", "true").
		Param("timeoutSeconds", strconv.Itoa(int(jitter(watchLength).Seconds()))).Stream(ctx)
	noAnswer.Stop()
	if err == nil {
		defer body.Close()
		if w.unreachable {
			w.unreachable = false
			c.announceReachable()
		}
		w.Report(nil)
		opened := time.Now()
		err = w.read(ctx, body, func() { cancel(errQuiet) })
		if time.Since(opened) > steady {
			w.backoff = firstBackoff
		}
	}
	// A stream that was cancelled may also end as if the server had closed it.
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (w *Watch[T]) read(ctx context.Context, body io.Reader, giveUp func()) error {
	limit := jitter(quietLimit)
	quiet := time.AfterFunc(limit, giveUp)
	defer quiet.Stop()
	if w.Reopen != nil {
		go func() {
			select {
			case <-w.Reopen:
				giveUp()
			case <-ctx.Done():
			}
		}()
	}
	decoder := json.NewDecoder(body)
	for {
		var event struct {
			Type   string          `json:"type"`
			Object json.RawMessage `json:"object"`
		}
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		quiet.Reset(limit)
		if err := w.apply(event.Type, event.Object); err != nil {
			return err
		}
	}
}

func (w *Watch[T]) trim(object *T) {
	if w.Trim != nil {
		w.Trim(object)
	}
}

func (w *Watch[T]) apply(kind string, data []byte) error {
	if kind == "ERROR" {
		var failure apierrors.StatusError
		if err := json.Unmarshal(data, &failure.ErrStatus); err != nil {
			return err
		}
		return &failure
	}
	var object T
	if err := json.Unmarshal(data, &object); err != nil {
		w.listed = false // the same event would come again
		return err
	}
	w.trim(&object)
	switch kind {
	case "ADDED", "MODIFIED":
		w.Update(object)
	case "DELETED":
		w.Delete(object)
	}
	if version := object.resourceVersion(); version != "" {
		w.version = version
	}
	return nil
}
