// Package daemon runs the parts of the proxy as one process, on a node or as a sidecar.
// It starts them in a safe order, says when they are ready, and reports on them. No
// request from a pod passes through it.
package daemon

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
	"github.com/imds-proxy/imds-proxy/proxy/server"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

const (
	// restartPrefetchTime spreads the first fetches after a restart, when the pods already
	// hold credentials. See "A fleet" in docs/performance.md.
	restartPrefetchTime = 3 * time.Minute
	// maxDetectDelay limits the back-off while the node's cloud is not known.
	maxDetectDelay = 5 * time.Second
)

// Config holds the settings of serve.
type Config struct {
	// Clouds are the candidates for the home cloud, and Federated the clouds to serve beside it.
	Clouds, Federated providers.Clouds
	// Provider holds those settings of the providers that come from flags.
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
	// Settings are the flags in force, which status shows.
	Settings []report.Setting
	Logger   *zap.Logger
	// LostLogLines counts the lines that never reached the log's reader.
	LostLogLines func() uint64
}

// Daemon is the proxy of a node.
type Daemon struct {
	*core
	cfg     Config
	started time.Time
	server  *server.Server
	fence   *nodeFence   // nil if the node is left open
	network *podNetwork  // nil with --intercept none
	kube    *kube.Client // nil for static callers
	pods    *kube.Store  // nil for static callers

	// The milestones of the start are opened, decidable, mayTakeOver and serving, in that
	// order. If no other process is active, serving waits for none of the others.
	opened      *lifecycle.Milestone // the home cloud is known
	mayTakeOver *lifecycle.Milestone // a handover would cost no pod anything
	serving     *lifecycle.Milestone // the process has become active for the first time
	// canServePods is set once the start has shown that pods can be served.
	canServePods atomic.Bool
	// active is set while pods' requests come to this process.
	active       atomic.Bool
	taintPending atomic.Bool

	// upgrading is set if an old process was running when this process started.
	upgrading bool
	// remembered is the part of the old process's snapshot that waits for the list of pods.
	remembered []kube.Remembered

	// writing is held for as long as this process may write rules.
	writing sync.Mutex
	// retired ends when the rules are being removed on request.
	retired     context.Context
	markRetired context.CancelFunc
}

// New validates the settings and the policy. It changes nothing on the node.
func New(cfg Config) (*Daemon, error) {
	d := &Daemon{
		cfg: cfg, started: time.Now(),
		opened: lifecycle.NewMilestone(), mayTakeOver: lifecycle.NewMilestone(), serving: lifecycle.NewMilestone(),
	}
	d.retired, d.markRetired = context.WithCancel(context.Background())
	brokerConfig := broker.Config{
		Env: policy.Env{Sources: cfg.Sources, Tokenless: cfg.Tokenless}, Logger: cfg.Logger,
		Waiting: func() []string { return d.readiness().Waiting },
	}
	if cfg.Kubernetes != nil {
		// The client is made only once the node is closed.
		brokerConfig.Event = func(pod providers.Caller, reason, message string) { d.kube.Event(pod, reason, message) }
	}
	d.core = newCore(brokerConfig, func(p *policy.Policy) error { return p.Fits(cfg.Kubernetes == nil) })
	d.fence = d.newFence()

	// Only Run reads the real key.
	if err := broker.CheckFederated(cfg.Federated, d.providerSettings(cfg.Provider, []byte(rand.Text()))); err != nil {
		return nil, err
	}
	return d, d.loadPolicy()
}

// loadPolicy reads a policy file at once, so that a bad file stops the start. A ConfigMap
// is read by its watch.
func (d *Daemon) loadPolicy() error {
	switch {
	case d.cfg.PolicyFile != "":
		loaded, err := policy.Load(d.cfg.PolicyFile)
		if err != nil {
			return err
		}
		return d.policy.start(d.cfg.PolicyFile, loaded)
	case d.cfg.Kubernetes != nil && d.cfg.Kubernetes.PolicyConfigMap.Name != "":
		d.policy.state.Source = "configmap " + d.cfg.Kubernetes.PolicyConfigMap.String()
		return nil
	}
	return d.policy.start("none", policy.Empty())
}

// Run serves until ctx ends, and then drains. The fence goes in before anything else can
// fail, and stays when Run returns, so that pods never reach the real service.
func (d *Daemon) Run(ctx context.Context) (err error) {
	dir := d.cfg.StateDir
	if d.fence != nil {
		d.closeNode(ctx)
		defer func() {
			if err != nil && d.retired.Err() == nil && !dir.InUse(ctx) {
				err = fmt.Errorf("%w\n%s", err, describeNodeWithoutProxy())
			}
		}()
	}
	if err := d.assemble(); err != nil {
		return err
	}

	dir.AwaitRepair(ctx, d.cfg.AdminListen)
	if err := dir.Prepare(); err != nil {
		return err
	}
	key, isNewKey, err := dir.TokenKey()
	if err != nil {
		return err
	}
	settings := d.providerSettings(d.cfg.Provider, key)
	if d.pods != nil {
		settings.Tokens = d.pods
	}
	d.log.Info("starting", zap.String("version", d.cfg.Version), zap.Stringer("admin", d.cfg.AdminListen))
	if d.upgrading = dir.InUse(ctx); d.upgrading {
		// The snapshot comes before the providers start, so that nothing is fetched twice.
		if d.remembered, err = d.restoreSnapshot(ctx); err != nil {
			d.log.Warn("got no snapshot from the running proxy; fetching credentials anew", zap.Error(err))
		}
	} else if !isNewKey {
		settings.PrefetchSpread = restartPrefetchTime
	}

	parts := []part{func(ctx context.Context) error { return d.runClouds(ctx, settings) }, d.watchPolicy, d.becomeReady}
	if d.pods != nil {
		parts = append(parts, d.kube.SendEvents, d.pods.Run, d.prefetchForPods)
	}
	if d.fence != nil {
		parts = append(parts, d.reportEarlyPods)
	}
	if d.network != nil {
		parts = append(parts, d.network.checkKernel, d.repeatChecks)
	}
	return runWithParts(ctx, parts, func(ctx context.Context) error {
		err := upgrade.Run(ctx, upgrade.Config{
			Dir:          dir,
			Key:          key,
			Addrs:        append([]netip.AddrPort{d.cfg.AdminListen}, d.cfg.Listen...),
			Ready:        d.mayTakeOver.Done(),
			Retired:      d.retired.Done(),
			ServesPods:   true,
			Serve:        d.serve,
			ServeControl: d.serveControl,
			Snapshot:     d.snapshot,
			OnStandBy:    d.standBy,
			Logger:       d.log,
		})
		d.log.Info("draining")
		if d.network != nil {
			d.network.Close()
		}
		d.server.Drain()
		return err
	})
}

// assemble makes the parts that New leaves out, because they can fail for reasons other
// than the settings, and the node must be closed first.
func (d *Daemon) assemble() error {
	if d.cfg.Kubernetes != nil {
		if err := d.connectToKubernetes(); err != nil {
			return err
		}
	}
	serverConfig := server.Config{
		Broker: d.broker, Version: d.cfg.Version, RateLimit: d.cfg.RateLimit,
		OnRefusal: d.broker.Raise, Logger: d.log, Registry: d.registry,
	}
	if d.cfg.Intercept {
		d.network = d.newPodNetwork()
		serverConfig.Yield = d.network.Yield
	}
	d.server = server.New(serverConfig)
	d.registerMetrics()
	return nil
}

// runClouds finds out which cloud the node is in, and runs the providers.
func (d *Daemon) runClouds(ctx context.Context, settings providers.Config) error {
	var home providers.Cloud
	if !lifecycle.Retry(ctx, maxDetectDelay, func() (err error) {
		home, err = d.cfg.Clouds.Detect(ctx, settings.Upstream)
		return err
	}, func(err error) { d.log.Warn("cannot tell which cloud this is; trying again", zap.Error(err)) }) {
		return nil
	}
	// --federate may list the home cloud, so that one list serves a fleet in several clouds.
	federated := slices.DeleteFunc(slices.Clone(d.cfg.Federated), func(c providers.Cloud) bool { return c.Name == home.Name })
	if err := d.broker.Open(home, federated, settings); err != nil {
		return err
	}
	d.opened.Reach()
	if d.pods != nil {
		var warning sync.WaitGroup
		defer warning.Wait()
		warning.Go(func() { d.warnOfAudiences(ctx, append(providers.Clouds{home}, federated...).Audiences(settings)) })
	}
	return d.broker.Run(ctx, func(cloud providers.CloudName, err error) {
		d.log.Warn("cannot read the node's description from the metadata service; trying again",
			zap.String("provider", string(cloud)), zap.Stringer("upstream", settings.Upstream), zap.Error(err))
	})
}

func (d *Daemon) watchPolicy(ctx context.Context) error {
	switch {
	case d.cfg.PolicyFile != "":
		return d.policy.watchFile(ctx)
	case d.cfg.Kubernetes != nil && d.cfg.Kubernetes.PolicyConfigMap.Name != "":
		return d.policy.watchConfigMap(ctx, d.kube, d.cfg.Kubernetes.PolicyConfigMap)
	}
	return nil
}

// becomeReady takes the process through the steps of its start. It returns early only if ctx ends.
func (d *Daemon) becomeReady(ctx context.Context) error {
	// Requests can be answered even before the node's description and all pods have been read.
	if !d.opened.Await(ctx) || !d.policy.loaded.Await(ctx) || (d.pods != nil && !d.pods.Tried.Await(ctx)) {
		return nil
	}
	if d.pods != nil {
		d.pods.Restore(d.remembered)
		d.remembered = nil
	}
	d.decidable.Reach()

	// To take over from an old process, this process must be able to serve the pods as well.
	if !d.broker.AwaitDiscovery(ctx) || (d.pods != nil && !d.pods.Synced.Await(ctx)) {
		return nil
	}
	if d.network != nil && (!d.network.kernelWorks.Await(ctx) || !d.network.retry(ctx, d.checkRunningPods)) {
		return nil
	}
	d.canServePods.Store(true)
	if d.upgrading {
		d.prepareHandover(ctx)
	}
	d.mayTakeOver.Reach()

	if !d.serving.Await(ctx) {
		return nil
	}
	for d.lacksFence() {
		if !lifecycle.Sleep(ctx, fenceInterval) {
			return nil
		}
	}
	d.log.Info("ready")
	if d.taintPending.Load() {
		d.liftTaint(ctx)
	}
	return nil
}

// readiness says whether pods are being answered. An outage of the cloud or of the API
// server does not make the process unready, since known pods are still served.
func (d *Daemon) readiness() report.Readiness {
	var waiting []string
	lacks := func(what string, lacking bool) {
		if lacking {
			waiting = append(waiting, what)
		}
	}
	node, _ := d.broker.Nodes()
	lacks("the metadata service", node == nil)
	lacks("a valid policy", !d.policy.loaded.Reached())
	lacks("the API server's list of pods", d.pods != nil && !d.pods.Synced.Reached())
	lacks("a readable CNI cache", d.callersStatus().CacheFault != "")
	lacks("the interception rules", d.lacksFence())
	lacks("its turn at the sockets", !d.active.Load())
	// These steps come after the others, so they are named only if they fail or are all that is left.
	lacks("a way into pods' network namespaces", d.network != nil && (*d.network.problem.Load() != "" || len(waiting) == 0 && !d.canServePods.Load()))
	lacks("its search for pods that ran before the rules", len(waiting) == 0 && d.fence != nil && !d.fence.earlyPodsKnown.Load())
	return report.Readiness{Instance: d.cfg.Instance, Ready: len(waiting) == 0, Waiting: waiting}
}
