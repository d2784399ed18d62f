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
	// maxMessage leaves room for the mark of a cut within an Event's 1 KiB.
	maxMessage = 1020

	// A repeat is counted at once, and the count is written this often at most.
	repeatInterval = 5 * time.Minute
	podInterval    = time.Minute
	podBurst       = 5
	nodeInterval   = 10 * time.Second
	nodeBurst      = 25

	rememberedPods = 256
	seriesPerPod   = 8
)

// series is one Event object: the same words about the same object, counted.
type series struct {
	about           objectReference
	name            string
	reason, message string
	first           time.Time

	// The queue's lock guards these.
	count  int
	queued time.Time

	// created belongs to Run.
	created bool
}

type podEvents struct {
	limit  *rate.Limiter
	series []*series
}

type eventQueue struct {
	mu      sync.Mutex
	pods    *simplelru.LRU[string, *podEvents]
	limit   *rate.Limiter
	pending chan *series
}

func newEventQueue() *eventQueue {
	pods, _ := simplelru.NewLRU[string, *podEvents](rememberedPods, nil) // fails only for a size of zero
	return &eventQueue{
		pods:    pods,
		limit:   rate.NewLimiter(rate.Every(nodeInterval), nodeBurst),
		pending: make(chan *series, nodeBurst),
	}
}

// Event queues a warning on a pod, for Run to send. It never blocks. Repeats
// are counted on one Event, and what passes the pod's or the node's rate limit
// is dropped.
func (c *Client) Event(pod providers.Caller, reason, message string) {
	if pod.UID != "" {
		c.raise(objectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Pod, UID: pod.UID}, reason, message)
	}
}

// NodeEvent is Event for this node. Kubelet too gives its name as its UID, which
// is what "kubectl describe node" looks for.
func (c *Client) NodeEvent(reason, message string) {
	c.raise(objectReference{APIVersion: "v1", Kind: "Node", Name: c.node, UID: c.node}, reason, message)
}

func (c *Client) raise(about objectReference, reason, message string) {
	// A pod author's text must not steer the terminal of whoever describes the pod.
	message = report.Truncate(report.EscapeLine(report.Truncate(message, maxMessage)), maxMessage)
	now := time.Now()
	q := c.events
	q.mu.Lock()
	defer q.mu.Unlock()

	events, ok := q.pods.Get(about.UID)
	if !ok {
		events = &podEvents{limit: rate.NewLimiter(rate.Every(podInterval), podBurst)}
		q.pods.Add(about.UID, events)
	}
	s := events.find(reason, message)
	if s != nil {
		if s.count++; now.Sub(s.queued) < repeatInterval {
			return
		}
	}
	// The pod's own limit comes first, so that a flood spends little of the node's.
	if events.limit.TokensAt(now) < 1 || !q.limit.AllowN(now, 1) {
		return
	}
	events.limit.AllowN(now, 1)
	if s == nil {
		s = &series{about: about, name: eventName(about.Name), reason: reason, message: message, first: now, count: 1}
		if len(events.series) == seriesPerPod {
			events.series = events.series[1:]
		}
		events.series = append(events.series, s)
	}
	select {
	case q.pending <- s:
		s.queued = now
	default:
	}
}

func (p *podEvents) find(reason, message string) *series {
	for _, s := range p.series {
		if s.reason == reason && s.message == message {
			return s
		}
	}
	return nil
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
		// The server forgets an Event after an hour; then it is made anew.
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
	// After a lost reply the Event may exist: the next patch finds out.
	s.created = true
	return err
}
