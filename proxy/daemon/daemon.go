// Package daemon runs the parts of the proxy as one process: it starts them in a
// safe order, says when they are ready, and reports on them.
package daemon

import (
	"context"
	"crypto/rand"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
	"github.com/imds-proxy/imds-proxy/proxy/server"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

// restartWarmUp spreads the first fetches after a restart, when the pods already
// hold credentials. See "A fleet" in docs/performance.md.
const restartWarmUp = 3 * time.Minute

// stuckAfter is far longer than any repair or reload takes, its retries included.
const stuckAfter = time.Minute

// Config holds the settings of serve.
type Config struct {
	// Clouds are those that the node may be on, and Federated those to serve beside it.
	Clouds, Federated providers.Clouds
	// Provider has the providers' settings, as far as flags give them.
	Provider providers.Config

	// Kubernetes is nil for static callers.
	Kubernetes *KubernetesConfig
	PolicyFile string
	Sources    policy.Sources
	Tokenless  bool
	RateLimit  int

	// Intercept turns on the listeners in pods and the fence's table. Without it,
	// callers are answered at Listen.
	Intercept   bool
	UplinkGuard bool
	NetnsDirs   []string
	Listen      []netip.AddrPort
	AdminListen netip.AddrPort
	StateDir    upgrade.Dir

	Instance string
	Version  string
	Settings []report.Setting
	Logger   *zap.Logger
	// LostLogLines, if set, counts the lines that never reached the log's reader.
	LostLogLines func() uint64
}

// Daemon is the running proxy.
type Daemon struct {
	cfg      Config
	log      *zap.Logger
	started  time.Time
	registry *prometheus.Registry

	health    lifecycle.Monitor
	upstreams *Upstreams
	broker    *broker.Broker
	policies  *policies
	fence     *fence.Fence // nil if the node is left open
	network   *podNetwork  // nil with --intercept none
	checks    *checks
	early     *earlyPods
	pods      *nodePods // nil for static callers
	server    *server.Server

	// released ends when the rules are being removed on request. writing is held for
	// as long as they may be written.
	released context.Context
	release  context.CancelFunc
	writing  sync.Mutex

	// succeeds is whether another proxy was running when this one started, and
	// inherited whether it sent a snapshot. remembered is part of that.
	succeeds, inherited bool
	remembered          []kube.Remembered
	// opened is reached when the cloud is known, decidable when requests need wait
	// for nothing more, prepared when the process may also take over from another,
	// and serving when it first becomes active.
	opened, decidable, prepared, serving *lifecycle.Milestone
	// servable is set once the start has shown that pods can be served. active is set
	// while their requests come to this process.
	servable, active atomic.Bool
}

// New validates the settings and the policy. It changes nothing on the node.
func New(cfg Config) (*Daemon, error) {
	d := &Daemon{
		cfg: cfg, log: cfg.Logger, started: time.Now(), registry: prometheus.NewRegistry(),
		opened: lifecycle.NewMilestone(), decidable: lifecycle.NewMilestone(), prepared: lifecycle.NewMilestone(), serving: lifecycle.NewMilestone(),
	}
	d.health.Patience = stuckAfter
	d.upstreams = NewUpstreams(d.registry, d.log)
	d.checks, d.early = &checks{d: d}, newEarlyPods(d)

	d.released, d.release = context.WithCancel(context.Background())
	d.fence = d.newFence()

	var err error
	// The real key is read only by Run.
	if err := broker.CheckFederated(cfg.Federated, d.providerSettings([]byte(rand.Text()), 0)); err != nil {
		return nil, err
	}
	if d.policies, err = newPolicies(d); err != nil {
		return nil, err
	}
	return d, nil
}

// assemble makes the parts that need something of the node, and so can fail for
// reasons other than the settings.
func (d *Daemon) assemble() (err error) {
	cfg := d.cfg
	path := broker.Config{
		Env:   policy.Env{Sources: cfg.Sources, Tokenless: cfg.Tokenless},
		Ready: d.decidable, Waiting: func() []string { return d.Readiness().Waiting }, Logger: d.log,
	}
	if cfg.Kubernetes != nil {
		if d.pods, err = newPods(d); err != nil {
			return err
		}
		path.Event = d.pods.client.Event
	}
	d.broker = broker.New(path)
	d.policies.start()
	var yield func()
	if cfg.Intercept {
		d.network = newPodNetwork(d)
		yield = d.network.Yield
	}
	d.server = server.New(server.Config{
		Broker:    d.broker,
		Version:   cfg.Version,
		RateLimit: cfg.RateLimit,
		OnRefusal: d.broker.Raise,
		Yield:     yield,
		Logger:    d.log,
		Registry:  d.registry,
	})
	d.registerMetrics()
	return nil
}

// Run serves until ctx ends, and then drains. The fence goes in before anything else
// can fail, and stays when it returns, so that pods never reach the real service.
func (d *Daemon) Run(ctx context.Context) (err error) {
	d.closeNode(ctx)
	if err = d.assemble(); err == nil {
		err = d.run(ctx)
	}
	if err != nil && d.fence != nil && d.released.Err() == nil && !d.cfg.StateDir.InUse(ctx) {
		return withFateOfPods(err)
	}
	return err
}

// run is Run on a node that is closed, or is a running proxy's.
func (d *Daemon) run(ctx context.Context) error {
	d.cfg.StateDir.AwaitRepair(ctx, d.cfg.AdminListen)
	if err := d.cfg.StateDir.Prepare(); err != nil {
		return err
	}
	key, newKey, err := d.cfg.StateDir.TokenKey()
	if err != nil {
		return err
	}
	d.succeeds = d.cfg.StateDir.InUse(ctx)
	var warmUp time.Duration
	if !newKey && !d.succeeds {
		warmUp = restartWarmUp
	}
	d.log.Info("starting", zap.String("version", d.cfg.Version), zap.Stringer("admin", d.cfg.AdminListen))
	if d.succeeds {
		d.beginSuccession(ctx)
	}

	// The parts outlive ctx, since requests that are draining need them.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	parts, life := errgroup.WithContext(life)
	parts.Go(func() error { return d.runClouds(life, d.providerSettings(key, warmUp)) })
	parts.Go(func() error { return d.policies.watch(life) })
	parts.Go(func() error { return d.checks.run(life) })
	parts.Go(func() error { return d.early.run(life) })
	parts.Go(func() error { return d.awaitReadiness(life) })
	if d.network != nil {
		parts.Go(func() error { return d.network.checkKernel(life) })
	}
	if d.pods != nil {
		parts.Go(func() error { return d.pods.run(life) })
	}
	parts.Go(func() error {
		defer end()
		running, stop := context.WithCancel(ctx)
		defer stop()
		defer context.AfterFunc(life, stop)()
		err := upgrade.Run(running, upgrade.Config{
			Dir:          d.cfg.StateDir,
			Key:          key,
			Addrs:        slices.Concat(d.cfg.Listen, []netip.AddrPort{d.cfg.AdminListen}),
			Ready:        d.prepared.Done(),
			Retired:      d.released.Done(),
			ServesPods:   true,
			OnStandBy:    d.standBy,
			Serve:        d.serve,
			ServeControl: func(listener net.Listener) { _ = Serve(context.Background(), listener, ControlHandler(d)) },
			Snapshot:     d.snapshot,
			Logger:       d.log,
		})
		d.log.Info("draining")
		d.leavePods()
		d.server.Drain()
		return err
	})
	return parts.Wait()
}
