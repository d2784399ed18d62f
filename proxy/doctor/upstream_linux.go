package doctor

import (
	"context"
	"crypto/rand"
	"fmt"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
)

// cloud is what the metadata service says now.
type cloud struct {
	providers.Node
	// front is the reply at its root.
	front dated
}

func (n *node) findCloud() (cloud, error) {
	var c cloud
	var err error
	if n.Provider.Upstream != nil {
		if c.front, err = n.get(n.Provider.Upstream.String()+"/", false); err != nil {
			return c, err
		}
	}
	ctx, cancel := context.WithTimeout(n.ctx, patience)
	defer cancel()
	detected, err := n.Clouds.Detect(ctx, n.Provider.Upstream)
	if err != nil {
		return c, err
	}
	settings := n.Provider
	settings.TokenKey, settings.Logger = []byte(rand.Text()), zap.NewNop()
	provider, err := detected.New(settings)
	if err != nil {
		return c, err
	}
	c.Node, err = provider.Discover(ctx)
	return c, err
}

func checkUpstream(n *node) finding {
	c, err := n.cloud()
	switch {
	case n.Provider.Upstream == nil:
		return found(NotChecked, "the node is in no cloud, and has no --upstream")
	case err == nil && c.Region == "":
		return found(OK, "a service answers at %s", n.Provider.Upstream)
	case err == nil:
		return found(OK, "%s answers at %s: region %s, account %s", c.Cloud, n.Provider.Upstream, c.Region, c.Account)
	case c.front.status == 0:
		return found(Failure, "the metadata service at %s does not answer the node", n.Provider.Upstream).because(err.Error()).fix(
			"# Check --upstream, the node's route to it, and the node's own OUTPUT rules:",
			"ip route get "+quote(n.Provider.Upstream.Hostname()),
			"# On an IPv6-only EC2 instance, use --upstream 'http://[fd00:ec2::254]'.")
	}
	return found(Failure, "%s answers, but does not describe the node", n.Provider.Upstream).
		because(err.Error(), fmt.Sprintf("GET / got status %d", c.front.status)).fix(
		"# Check --provider and --upstream. On AWS, status 403 means that the service is turned off:",
		`aws ec2 modify-instance-metadata-options --instance-id "$INSTANCE_ID" --http-endpoint enabled`)
}
