package kube

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"

	"github.com/imds-proxy/imds-proxy/internal/share"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const (
	// maxMessage leaves room for an ellipsis within an Event's 1 KiB.
	maxMessage = 1020

	// A repeat is counted at once, but the count is written at most this often.
	repeatInterval = 5 * time.Minute

	// These limit the Events about one pod, and all Events from this node.
	podInterval  = time.Minute
	podBurst     = 5
	nodeInterval = 10 * time.Second
	nodeBurst    = 35
	// Each namespace has a share of the same size as a pod's limit. Beyond that, it gets Events only
	// while the node has more than nodeReserve left, so that it cannot silence other namespaces.
	nodeReserve = 10

	// rememberedEvents is about as many Events as the node's limit allows in an hour, which is how
	// long the API server keeps an Event.
	rememberedEvents = 384
)

type eventKey struct {
	about           objectReference
	reason, message string
}

// series is an Event that counts the repeats of one message about one object.
type series struct {
	event
	// queued is when the Event was last queued to be sent.
	queued time.Time
}

type eventQueue struct {
	mu     sync.Mutex
	series *simplelru.LRU[eventKey, *series]
	// pods is keyed by UID. The node and the ConfigMap each count as a pod.
	pods, namespaces *share.Table[string]
	nodeLimit        *rate.Limiter
	pending          chan event
}

func newEventQueue() *eventQueue {
	limit := share.Limit{PerSecond: rate.Every(podInterval), Burst: podBurst}
	q := &eventQueue{
		pods: share.NewTable[string](limit), namespaces: share.NewTable[string](limit),
		nodeLimit: rate.NewLimiter(rate.Every(nodeInterval), nodeBurst), pending: make(chan event, nodeBurst),
	}
	q.series, _ = simplelru.NewLRU[eventKey, *series](rememberedEvents, nil) // fails only for a size of zero
	return q
}

// allow reports whether one more Event about an object is within the limits. Only an Event that is
// allowed counts against any of them.
func (q *eventQueue) allow(about objectReference, now time.Time) bool {
	pod, namespace := q.pods.Rate(about.UID), q.namespaces.Rate(about.Namespace)
	left := q.nodeLimit.TokensAt(now)
	if namespace.TokensAt(now) < 1 {
		left -= nodeReserve
	}
	if left < 1 || !pod.AllowN(now, 1) {
		return false
	}
	namespace.AllowN(now, 1)
	return q.nodeLimit.AllowN(now, 1)
}

// Event queues a warning on a pod, for SendEvents to send. It never blocks. Repeats
// are counted on one Event. Events over a limit are dropped.
func (c *Client) Event(pod providers.Caller, reason, message string) {
	if pod.UID != "" {
		c.queueEvent(objectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Pod, UID: pod.UID}, reason, message)
	}
}

// NodeEvent queues a warning on this node. Like the kubelet, it gives the node's name
// as the UID, because "kubectl describe node" looks for that.
func (c *Client) NodeEvent(reason, message string) {
	c.queueEvent(objectReference{APIVersion: "v1", Kind: "Node", Name: c.node, UID: c.node}, reason, message)
}

func (c *Client) queueEvent(about objectReference, reason, message string) {
	// The message is escaped, because it may quote a pod's author, and is printed in the terminal of
	// whoever describes the pod.
	message = report.Truncate(report.EscapeLine(report.Truncate(message, maxMessage)), maxMessage)
	now := time.Now()
	q := c.events
	q.mu.Lock()
	defer q.mu.Unlock()

	key := eventKey{about, reason, message}
	s, repeated := q.series.Get(key)
	if repeated {
		if s.Count++; now.Sub(s.queued) < repeatInterval {
			return
		}
	}
	if !q.allow(about, now) {
		return
	}
	if !repeated {
		s = &series{event: c.newEvent(key, now)}
		q.series.Add(key, s)
	}
	s.LastTimestamp = now.UTC().Format(time.RFC3339)
	select {
	case q.pending <- s.event:
		s.queued = now
	default:
	}
}

type event struct {
	Object
	eventCount
	APIVersion     string            `json:"apiVersion"`
	Kind           string            `json:"kind"`
	InvolvedObject objectReference   `json:"involvedObject"`
	Type           string            `json:"type"`
	Reason         string            `json:"reason"`
	Message        string            `json:"message"`
	FirstTimestamp string            `json:"firstTimestamp"`
	Source         map[string]string `json:"source"`
}

// eventCount is the part of an Event that a repeat changes.
type eventCount struct {
	Count         int    `json:"count"`
	LastTimestamp string `json:"lastTimestamp"`
}

func (c *Client) newEvent(key eventKey, now time.Time) event {
	// The prefix leaves room for the suffix within the 253 characters of a name.
	prefix := strings.TrimRight(key.about.Name[:min(len(key.about.Name), 200)], ".-")
	namespace := cmp.Or(key.about.Namespace, "default") // where a node's Events are kept
	return event{
		Object:     Object{Meta{Namespace: namespace, Name: fmt.Sprintf("%s.%016x", prefix, rand.Uint64())}},
		APIVersion: "v1", Kind: "Event", Type: "Warning", InvolvedObject: key.about, Reason: key.reason, Message: key.message,
		eventCount: eventCount{Count: 1}, FirstTimestamp: now.UTC().Format(time.RFC3339),
		Source: map[string]string{"component": "imds-proxy", "host": c.node},
	}
}

// SendEvents sends the queued Events until ctx ends.
func (c *Client) SendEvents(ctx context.Context) {
	warn := rate.Sometimes{Interval: 10 * time.Minute}
	for {
		select {
		case <-ctx.Done():
			return
		case e := <-c.events.pending:
			if err := c.sendEvent(ctx, e); err != nil && ctx.Err() == nil {
				about := e.InvolvedObject
				warn.Do(func() {
					c.log.Warn("cannot record an Event", zap.String(strings.ToLower(about.Kind), path.Join(about.Namespace, about.Name)), zap.Error(err))
				})
			}
		}
	}
}

func (c *Client) sendEvent(ctx context.Context, e event) error {
	path := "/api/v1/namespaces/" + e.Metadata.Namespace + "/events"
	if e.Count > 1 {
		// The Event may not exist, because it never arrived, or the server deleted it after an hour.
		_, err := sendJSON(ctx, c.rest.Patch(types.MergePatchType).AbsPath(path, e.Metadata.Name).MaxRetries(0), e.eventCount)
		if !IsNotFound(err) {
			return err
		}
	}
	_, err := sendJSON(ctx, c.rest.Post().AbsPath(path).SetHeader("Content-Type", "application/json").MaxRetries(0), e)
	return err
}
