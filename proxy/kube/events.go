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
	nodeBurst    = 25

	// rememberedEvents is about as many as the node's limit allows in an Event's life of an hour.
	rememberedEvents = 384
	rememberedPods   = 256
)

type eventKey struct {
	about           objectReference
	reason, message string
}

// series is one Event object. It counts the repeats of a message about an object.
type series struct {
	eventKey
	name  string
	first time.Time

	// The queue's lock guards these.
	count  int
	queued time.Time

	// Only Run uses created.
	created bool
}

type eventQueue struct {
	mu     sync.Mutex
	series *simplelru.LRU[eventKey, *series]
	// podLimits is by UID. The node and the ConfigMap each count as a pod.
	podLimits *simplelru.LRU[string, *rate.Limiter]
	nodeLimit *rate.Limiter
	pending   chan *series
}

func newEventQueue() *eventQueue {
	q := &eventQueue{nodeLimit: rate.NewLimiter(rate.Every(nodeInterval), nodeBurst), pending: make(chan *series, nodeBurst)}
	// NewLRU fails only for a size of zero.
	q.series, _ = simplelru.NewLRU[eventKey, *series](rememberedEvents, nil)
	q.podLimits, _ = simplelru.NewLRU[string, *rate.Limiter](rememberedPods, nil)
	return q
}

// Event queues a warning on a pod, for Run to send. It never blocks. Repeats
// are counted on one Event. Events over the pod's or the node's rate limit are dropped.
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
	// A pod author's text must not steer the terminal of whoever describes the pod.
	message = report.Truncate(report.EscapeLine(report.Truncate(message, maxMessage)), maxMessage)
	now := time.Now()
	q := c.events
	q.mu.Lock()
	defer q.mu.Unlock()

	key := eventKey{about, reason, message}
	s, repeated := q.series.Get(key)
	if repeated {
		if s.count++; now.Sub(s.queued) < repeatInterval {
			return
		}
	}
	podLimit, ok := q.podLimits.Get(about.UID)
	if !ok {
		podLimit = rate.NewLimiter(rate.Every(podInterval), podBurst)
		q.podLimits.Add(about.UID, podLimit)
	}
	// The pod's limit is checked first, so that one pod's flood uses up little of the node's limit.
	if podLimit.TokensAt(now) < 1 || !q.nodeLimit.AllowN(now, 1) {
		return
	}
	podLimit.AllowN(now, 1)
	if !repeated {
		s = &series{eventKey: key, name: eventName(about.Name), first: now, count: 1}
		q.series.Add(key, s)
	}
	select {
	case q.pending <- s:
		s.queued = now
	default:
	}
}

// eventName leaves room for its suffix within the 253 characters of a name.
func eventName(pod string) string {
	return fmt.Sprintf("%s.%016x", strings.TrimRight(pod[:min(len(pod), 200)], ".-"), rand.Uint64())
}

// Run sends the queued Events until ctx ends.
func (c *Client) Run(ctx context.Context) error {
	defer c.http.CloseIdleConnections()
	warn := rate.Sometimes{Interval: 10 * time.Minute}
	for {
		select {
		case <-ctx.Done():
			return nil
		case s := <-c.events.pending:
			if err := c.sendEvent(ctx, s); err != nil && ctx.Err() == nil {
				warn.Do(func() {
					c.log.Warn("cannot record an Event", zap.String(strings.ToLower(s.about.Kind), path.Join(s.about.Namespace, s.about.Name)), zap.Error(err))
				})
			}
		}
	}
}

type eventCount struct {
	Count         int    `json:"count"`
	LastTimestamp string `json:"lastTimestamp"`
}

type event struct {
	Object
	eventCount
	APIVersion     string          `json:"apiVersion"`
	Kind           string          `json:"kind"`
	InvolvedObject objectReference `json:"involvedObject"`
	Type           string          `json:"type"`
	Reason         string          `json:"reason"`
	Message        string          `json:"message"`
	FirstTimestamp string          `json:"firstTimestamp"`
	Source         struct {
		Component string `json:"component"`
		Host      string `json:"host"`
	} `json:"source"`
}

func (c *Client) sendEvent(ctx context.Context, s *series) error {
	c.events.mu.Lock()
	count := eventCount{Count: s.count, LastTimestamp: s.queued.UTC().Format(time.RFC3339)}
	c.events.mu.Unlock()

	namespace := cmp.Or(s.about.Namespace, "default") // where a node's Events are kept
	path := "/api/v1/namespaces/" + namespace + "/events"
	if s.created {
		// The server deletes an Event after an hour, and it must then be created again.
		_, err := sendJSON(ctx, c.rest.Patch(types.MergePatchType).AbsPath(path, s.name).MaxRetries(0), count)
		if !IsNotFound(err) {
			return err
		}
	}
	e := event{
		Object: Object{Meta{Namespace: namespace, Name: s.name}}, eventCount: count,
		APIVersion: "v1", Kind: "Event", Type: "Warning", Reason: s.reason, Message: s.message,
		InvolvedObject: s.about,
		FirstTimestamp: s.first.UTC().Format(time.RFC3339),
	}
	e.Source.Component, e.Source.Host = "imds-proxy", c.node
	_, err := sendJSON(ctx, c.rest.Post().AbsPath(path).SetHeader("Content-Type", "application/json").MaxRetries(0), e)
	// Even after an error the Event may exist. The next patch finds out.
	s.created = true
	return err
}
