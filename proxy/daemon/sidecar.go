// This file answers one pod on its own loopback, where no proxy can run on
// the node. It needs no privilege, no pod address and no Kubernetes API.

package daemon

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/server"
)

// SidecarConfig holds a sidecar's settings.
type SidecarConfig struct {
	Cloud  providers.Cloud
	Listen netip.AddrPort
	Policy *policy.Policy
	// PolicyFile, if set, is where Policy came from. It is watched.
	PolicyFile string
	Tokenless  bool

	// Provider has the settings that flags give. Its upstream is nil where the
	// platform has no metadata service.
	Provider providers.Config
	// Check refuses a policy that the settings cannot serve.
	Check func(*policy.Policy) error
	// TokenFile, if set, holds a token to exchange for credentials.
	TokenFile string

	// ShutdownDelay is how long to go on serving once told to stop.
	ShutdownDelay time.Duration
	Version       string
	Logger        *zap.Logger
}

// Sidecar is a running sidecar.
type Sidecar struct {
	cfg    SidecarConfig
	broker *broker.Broker
}

// SidecarCaller is the only caller. Its containers share loopback, so whichever of those
// addresses a request comes from tells nothing.
var SidecarCaller = policy.Caller{Addr: netip.AddrFrom4([4]byte{127, 0, 0, 1})}

// NewSidecar validates the settings, the files and the policy.
func NewSidecar(cfg SidecarConfig) (*Sidecar, error) {
	if err := cfg.Check(cfg.Policy); err != nil {
		return nil, err
	}
	settings := cfg.Provider
	settings.Observer, settings.Logger = NewUpstreams(nil, cfg.Logger), cfg.Logger
	// After a restart an SDK's session token gets 401, and it asks for another.
	settings.TokenKey = []byte(rand.Text())
	if cfg.TokenFile != "" {
		file := tokenFile(cfg.TokenFile)
		if _, err := file.read(); err != nil {
			return nil, err
		}
		settings.Tokens = file
	}
	ready := lifecycle.NewMilestone()
	defer ready.Reach()
	b := broker.New(broker.Config{Env: policy.Env{Tokenless: cfg.Tokenless}, Ready: ready, Logger: cfg.Logger})
	b.SetPolicy(cfg.Policy)
	b.Retain([]policy.Caller{SidecarCaller})
	return &Sidecar{cfg: cfg, broker: b}, b.Open(cfg.Cloud, nil, settings)
}

// Run serves until ctx ends and the shutdown delay has passed, and then drains.
func (s *Sidecar) Run(ctx context.Context) error {
	// Listening comes first: containers may start at once, and their requests
	// then wait in the queue rather than fail.
	listener, err := net.Listen("tcp", s.cfg.Listen.String())
	if err != nil {
		return fmt.Errorf("%w; choose another port with --listen", err)
	}
	log := s.cfg.Logger
	pods := server.New(server.Config{Broker: s.broker, Version: s.cfg.Version, Logger: log})

	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	parts, life := errgroup.WithContext(life)
	parts.Go(func() error { return s.broker.Run(life, s.undiscovered) })
	if s.cfg.PolicyFile != "" {
		parts.Go(func() error { return policy.WatchFile(life, s.cfg.PolicyFile, nil, s.reload) })
	}

	parts.Go(func() error {
		defer end()
		log.Info("serving", zap.Stringer("listen", s.cfg.Listen), zap.String("provider", string(s.cfg.Cloud.Name)),
			zap.Strings("identities", s.broker.Status(SidecarCaller).Identities()))
		pods.Serve(listener, broker.Address(SidecarCaller.Addr))
		pods.Drain()
		return nil
	})

	select {
	case <-ctx.Done():
		log.Info("stopping", zap.Duration("after", s.cfg.ShutdownDelay))
		lifecycle.Sleep(life, s.cfg.ShutdownDelay)
	case <-life.Done():
	}
	pods.SetRetiring(true)
	_ = listener.Close()
	return parts.Wait()
}

func (s *Sidecar) undiscovered(_ providers.CloudName, err error) {
	s.cfg.Logger.Warn("cannot read the metadata service; trying again", zap.Error(err),
		zap.String("fix", "where the platform has none, give --token-file, or a file of a secret or certificate"))
}

func (s *Sidecar) reload(loaded *policy.Policy, err error) {
	if err == nil {
		err = s.cfg.Check(loaded)
	}
	if err != nil {
		s.cfg.Logger.Error("policy rejected; the last good one stays in force", zap.Error(err))
		return
	}
	s.broker.SetPolicy(loaded)
	s.cfg.Logger.Info("policy loaded", zap.String("hash", loaded.Hash()), zap.Int("rules", loaded.Len()))
}
