package daemon

import (
	"context"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
)

// warnOfAudiences says so if tokens that are minted for a cloud would open the cluster.
func (p *nodePods) warnOfAudiences(ctx context.Context, minted []string) {
	if len(minted) == 0 || !p.store.Synced.Await(ctx) {
		return
	}
	var pod providers.Caller
	if present := p.store.Pods(); len(present) > 0 {
		pod = providers.Caller{Namespace: present[0].Namespace, Pod: present[0].Name, UID: present[0].UID, ServiceAccount: present[0].ServiceAccount}
	}
	switch accepted, err := p.client.AcceptedAudiences(ctx, minted, pod); {
	case len(accepted) > 0:
		p.d.log.Warn("the API server accepts an audience that is minted for a cloud, so such a token also opens the cluster; 'imds-proxy doctor' gives the fix",
			zap.Strings("audiences", accepted))
	case err != nil && ctx.Err() == nil:
		p.d.log.Info("cannot tell whether the API server accepts a cloud's audience", zap.Error(err))
	}
}
