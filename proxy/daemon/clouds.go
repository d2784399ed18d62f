package daemon

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
)

const detectionPause = 5 * time.Second

func (d *Daemon) providerSettings(tokenKey []byte, warmUp time.Duration) providers.Config {
	settings := d.cfg.Provider
	settings.TokenKey, settings.WarmUp, settings.Observer, settings.Logger = tokenKey, warmUp, d.upstreams, d.log
	if d.pods != nil {
		settings.Tokens = d.pods.store
	}
	return settings
}

// runClouds finds out which cloud the node is on, and runs the providers.
func (d *Daemon) runClouds(ctx context.Context, settings providers.Config) error {
	var home providers.Cloud
	if !lifecycle.Retry(ctx, detectionPause, func() (err error) {
		home, err = d.cfg.Clouds.Detect(ctx, settings.Upstream)
		return err
	}, func(err error) { d.log.Warn("cannot tell which cloud this is; trying again", zap.Error(err)) }) {
		return nil
	}
	// One list can then serve a fleet on several clouds.
	federated := slices.DeleteFunc(slices.Clone(d.cfg.Federated), func(c providers.Cloud) bool { return c.Name == home.Name })
	if err := d.broker.Open(home, federated, settings); err != nil {
		return err
	}
	d.opened.Reach()
	if d.pods != nil {
		var check sync.WaitGroup
		defer check.Wait()
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		check.Go(func() {
			d.pods.warnOfAudiences(ctx, append(providers.Clouds{home}, federated...).Audiences(settings))
		})
	}
	return d.broker.Run(ctx, func(cloud providers.CloudName, err error) {
		d.log.Warn("cannot read the node's description from the metadata service; trying again",
			zap.String("provider", string(cloud)), zap.Stringer("upstream", settings.Upstream), zap.Error(err))
	})
}
