package broker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	discoveryTimeout = 5 * time.Second
	discoveryPause   = 5 * time.Second
)

// cloud is one that the broker serves.
type cloud struct {
	providers.Provider
	name providers.CloudName
	// tried is reached after the first attempt at discovery, and discovered once node is set.
	tried, discovered *lifecycle.Milestone
	node              providers.Node
}

func newCloud(kind providers.Cloud, settings providers.Config) (*cloud, error) {
	provider, err := kind.New(settings)
	if err != nil {
		return nil, err
	}
	return &cloud{Provider: provider, name: kind.Name, tried: lifecycle.NewMilestone(), discovered: lifecycle.NewMilestone()}, nil
}

func newFederated(kinds []providers.Cloud, settings providers.Config) (clouds []*cloud, _ error) {
	settings.Federated, settings.Upstream = true, nil
	var faults []error
	for _, kind := range kinds {
		c, err := newCloud(kind, settings)
		if err != nil {
			faults = append(faults, fmt.Errorf("--federate %s: %w", kind.Name, err))
		}
		clouds = append(clouds, c)
	}
	return clouds, errors.Join(faults...)
}

// CheckFederated reports all that is wrong with the settings of federated clouds.
func CheckFederated(kinds []providers.Cloud, settings providers.Config) error {
	_, err := newFederated(kinds, settings)
	return err
}

func (c *cloud) refuse(r *http.Request, access *providers.Access, refusal *providers.Refusal) Outcome {
	return Outcome{Reply: c.Render(r, refusal), Refusal: refusal, Access: access}
}

// Open makes the clouds' providers. It calls nothing over the network.
func (b *Broker) Open(homeCloud providers.Cloud, federated []providers.Cloud, settings providers.Config) error {
	settings.OnFailure = b.prefetchFailed
	first, err := newCloud(homeCloud, settings)
	if err != nil {
		return err
	}
	others, err := newFederated(federated, settings)
	if err != nil {
		return err
	}
	b.update(func(terms *Terms) {
		b.clouds = append([]*cloud{first}, others...)
		terms.Env.Cloud = first.name
		for _, c := range others {
			terms.Federated = append(terms.Federated, c.name)
		}
	})
	b.opened.Reach()
	return nil
}

// Run describes the node and renews credentials, from Open until ctx ends. It
// tells undiscovered of each new reason why a cloud cannot describe the node.
func (b *Broker) Run(ctx context.Context, undiscovered func(providers.CloudName, error)) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, c := range b.clouds {
		defer c.Close()
		group.Go(func() error {
			lifecycle.Retry(ctx, discoveryPause, func() error { return b.discover(ctx, c) }, func(err error) { undiscovered(c.name, err) })
			return nil
		})
	}
	<-ctx.Done()
	return group.Wait()
}

func (b *Broker) discover(ctx context.Context, c *cloud) error {
	ctx, cancel := context.WithTimeout(ctx, discoveryTimeout)
	defer cancel()
	node, err := c.Discover(ctx)

	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil && node.BaseRoleARN != "" {
		terms := *b.terms.Load()
		terms.Env.BaseRoleARN = node.BaseRoleARN
		b.terms.Store(&terms)
	}
	if err == nil {
		c.node = node
		c.discovered.Reach()
	}
	c.tried.Reach()
	b.restore()
	b.prefetch()
	if err == nil && c == b.clouds[home] {
		b.cfg.Logger.Info("found the node", zap.String("cloud", string(c.name)), zap.String("region", node.Region), zap.String("account", node.Account))
	}
	return err
}

// AwaitDiscovery reports whether every cloud had described the node before ctx ended.
func (b *Broker) AwaitDiscovery(ctx context.Context) bool {
	if !b.opened.Await(ctx) {
		return false
	}
	for _, c := range b.clouds {
		if !c.discovered.Await(ctx) {
			return false
		}
	}
	return true
}

// Nodes returns the home cloud's description of the node, which is nil until it
// is known, and what is known of the federated clouds.
func (b *Broker) Nodes() (own *providers.Node, federated []providers.Node) {
	if !b.opened.Reached() {
		return nil, nil
	}
	for index, c := range b.clouds {
		switch {
		case !c.discovered.Reached():
		case index == home:
			own = &c.node
		default:
			federated = append(federated, c.node)
		}
	}
	return own, federated
}

// Forget drops what every cloud has cached for an identity, and counts it.
func (b *Broker) Forget(identity string) (dropped int, _ error) {
	if !b.opened.Reached() {
		return 0, b.notReady()
	}
	for _, c := range b.clouds {
		dropped += c.Forget(identity)
		if base := b.terms.Load().Env.BaseRoleARN; base != "" {
			dropped += c.Forget(base + identity) // a role's bare name, as in a policy
		}
	}
	return dropped, nil
}
