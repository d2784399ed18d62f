// Package broker is the path of a request: it picks the cloud, identifies the caller,
// decides what that caller may have, and only then lets the provider answer. It
// also has each pod's credentials fetched before the pod asks.
package broker

import (
	"context"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const (
	// startHold is how long a request is held while the process starts. Most SDKs
	// take a 503 as final, so holding is the lesser harm.
	startHold = 2 * time.Second
	// maxVerdicts has room for every caller.
	maxVerdicts = 8192
	// home is the index of the home cloud, among the clouds and in a verdict.
	home = 0
)

var needsCaller = retryable(providers.ReasonUnknownCaller, "the cloud's provider took the request for one that needs no caller")

// Config holds a Broker's settings.
type Config struct {
	// Env has the settings that decisions depend on. The broker adds the cloud's.
	Env policy.Env
	// Ready is reached after Open and SetPolicy, once callers can be identified.
	// Until then, Waiting lists what is missing.
	Ready   *lifecycle.Milestone
	Waiting func() []string
	// Event, if set, raises an Event on a pod. It must not block.
	Event  func(pod providers.Caller, reason, message string)
	Logger *zap.Logger
}

// Broker answers requests.
type Broker struct {
	cfg Config
	// clouds is set before opened is reached, and starts with the home cloud.
	clouds   []*cloud
	opened   *lifecycle.Milestone
	terms    atomic.Pointer[Terms]
	verdicts *lru.Cache[policy.Caller, *Verdict]

	// mu keeps what is prefetched in step with the terms.
	mu       sync.Mutex
	retained retained
	// inherited holds the snapshots of clouds that cannot take theirs in yet.
	inherited map[providers.CloudName][]byte
}

// New makes a broker that holds every request until it is opened.
func New(cfg Config) *Broker {
	b := &Broker{cfg: cfg, opened: lifecycle.NewMilestone()}
	b.verdicts, _ = lru.New[policy.Caller, *Verdict](maxVerdicts) // fails only on a size under one
	b.terms.Store(&Terms{Env: cfg.Env})
	return b
}

// Outcome is how a request ends.
type Outcome struct {
	Reply *providers.Reply
	// Refusal is set if the reply words one.
	Refusal *providers.Refusal
	// Access names the caller, as far as it is known. It is set with every refusal
	// and every disclosure.
	Access *providers.Access
}

// Answer serves one request.
func (b *Broker) Answer(r *http.Request, peer Peer) Outcome {
	ctx := r.Context()
	if !b.opened.AwaitFor(ctx, startHold) {
		return b.Refuse(r, peer, b.notReady())
	}
	index := b.route(r)
	if index == home {
		if outcome, ok := b.answerAnonymous(r, peer); ok {
			return outcome
		}
	}

	caller, refusal := b.identify(ctx, peer)
	if refusal != nil {
		return b.Refuse(r, peer, refusal)
	}
	verdict := b.decideIn(ctx, index, caller)
	if index != home && !verdict.Decision.Named {
		// A pod with no identity in a federated cloud sees no sign of it.
		if outcome, ok := b.answerAnonymous(r, peer); ok {
			return outcome
		}
		index, verdict = home, b.decideIn(ctx, home, caller)
	}

	cloud, access := b.clouds[index], &verdict.Access
	if refusal := verdict.refusalOf(peer); refusal != nil {
		return cloud.refuse(r, access, refusal)
	}
	var reply *providers.Reply
	if index != home {
		reply, refusal = cloud.AnswerAnonymous(r, peer)
	}
	if reply == nil && refusal == nil {
		reply, refusal = cloud.Answer(r, peer, access)
	}
	if refusal != nil {
		return cloud.refuse(r, access, refusal)
	}
	return Outcome{Reply: reply, Access: access}
}

// route returns the index of the cloud that a request is meant for.
func (b *Broker) route(r *http.Request) int {
	for index := home + 1; index < len(b.clouds); index++ {
		if b.clouds[index].Owns(r) {
			return index
		}
	}
	return home
}

func (b *Broker) identify(ctx context.Context, peer Peer) (policy.Caller, *providers.Refusal) {
	if !b.cfg.Ready.AwaitFor(ctx, startHold) {
		return policy.Caller{}, b.notReady()
	}
	caller, err := peer.Caller(ctx)
	if err != nil {
		return caller, retryable(providers.ReasonUnknownCaller, err.Error())
	}
	return caller, nil
}

// decideIn returns the verdict in one cloud. If that needs the node's description,
// it waits for the first attempt to read it.
func (b *Broker) decideIn(ctx context.Context, index int, caller policy.Caller) *CloudVerdict {
	tried := b.clouds[index].tried
	wasTried, verdict := tried.Reached(), b.decide(caller).Clouds[index]
	if !wasTried && verdict.lacksNode() && tried.AwaitFor(ctx, startHold) {
		return b.decide(caller).Clouds[index]
	}
	return verdict
}

// answerAnonymous gives the provider no caller, and lets nothing be disclosed.
func (b *Broker) answerAnonymous(r *http.Request, peer Peer) (_ Outcome, answered bool) {
	reply, refusal := b.clouds[home].AnswerAnonymous(r, peer)
	if reply != nil && reply.Disclosure != nil {
		refusal = needsCaller
	}
	if refusal != nil {
		access, _ := b.peek(peer, home)
		return b.clouds[home].refuse(r, access, refusal), true
	}
	return Outcome{Reply: reply}, reply != nil
}

// Refuse words a refusal as the request's cloud would. It waits for nothing. The
// request is nil if none could be read.
func (b *Broker) Refuse(r *http.Request, peer Peer, refusal *providers.Refusal) Outcome {
	if r == nil || !b.opened.Reached() {
		access, _ := b.peek(peer, home)
		return refusePlainly(access, refusal)
	}
	access, index := b.peek(peer, b.route(r))
	return b.clouds[index].refuse(r, access, refusal)
}

// peek names a caller as far as it is known just now. It also returns the index of
// the cloud that answers it: the one given, or home if it has no identity there.
func (b *Broker) peek(peer Peer, index int) (*providers.Access, int) {
	caller, err := peer.Caller(noWait)
	if err != nil || !b.cfg.Ready.Reached() {
		return &providers.Access{Caller: caller.Identity()}, home
	}
	verdict := b.decide(caller)
	if !verdict.Clouds[index].Decision.Named {
		index = home
	}
	return &verdict.Clouds[index].Access, index
}

func refusePlainly(access *providers.Access, refusal *providers.Refusal) Outcome {
	return Outcome{Reply: plainReply(refusal.Status, "text/plain", []byte(refusal.Error()+"\n")), Refusal: refusal, Access: access}
}

func plainReply(status int, contentType string, body []byte) *providers.Reply {
	return &providers.Reply{Status: status, Header: http.Header{"Content-Type": {contentType}}, Body: body}
}

func (b *Broker) notReady() *providers.Refusal {
	return retryable(providers.ReasonNotReady, "imds-proxy is starting, and waits for "+strings.Join(b.cfg.Waiting(), ", "))
}

// retryable is a refusal that may well be over in a second.
func retryable(reason providers.Reason, message string) *providers.Refusal {
	return &providers.Refusal{Reason: reason, Status: http.StatusServiceUnavailable, Message: message, RetryAfter: time.Second}
}
