package daemon

import (
	"cmp"
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// stuckTimeout is far longer than any repair or reload takes, with its retries.
const stuckTimeout = time.Minute

// core holds the parts that a node's proxy and a sidecar both have.
type core struct {
	log       *zap.Logger
	registry  *prometheus.Registry
	health    *lifecycle.Monitor
	upstreams *upstreams
	broker    *broker.Broker
	policy    *policyLoader
	// decidable is reached when the broker has all that it needs to decide on requests.
	decidable *lifecycle.Milestone
}

// newCore makes the shared parts. checkPolicy refuses a policy that this process cannot serve.
func newCore(cfg broker.Config, checkPolicy func(*policy.Policy) error) *core {
	c := &core{log: cfg.Logger, registry: prometheus.NewRegistry(), health: &lifecycle.Monitor{Timeout: stuckTimeout}, decidable: lifecycle.NewMilestone()}
	cfg.Ready = c.decidable
	c.broker = broker.New(cfg)
	c.upstreams = newUpstreams(c.registry, c.log)
	c.policy = newPolicyLoader(c, checkPolicy)
	return c
}

// providerSettings completes the settings that come from flags.
func (c *core) providerSettings(settings providers.Config, tokenKey []byte) providers.Config {
	settings.TokenKey, settings.Observer, settings.Logger = tokenKey, c.upstreams, c.log
	return settings
}

// A part works in the background until ctx ends. Its error stops the process.
type part func(ctx context.Context) error

// runWithParts calls serve, whose context ends with ctx or when a part fails. The parts
// run until serve returns, since the requests that it drains still need them.
func runWithParts(ctx context.Context, parts []part, serve func(context.Context) error) error {
	partsCtx, stopParts := context.WithCancel(context.WithoutCancel(ctx))
	group, partsCtx := errgroup.WithContext(partsCtx)
	for _, run := range parts {
		group.Go(func() error { return run(partsCtx) })
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(partsCtx, stop)
	err := serve(ctx)
	stopParts()
	return cmp.Or(group.Wait(), err)
}
