package aws

import (
	"net/http"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const (
	regionPath = "meta-data/placement/region"
	zonePath   = "meta-data/placement/availability-zone"
)

// Owns picks what a federated AWS serves. EC2's other paths stay with the home
// cloud, since OpenStack has them too.
func (p *provider) Owns(r *http.Request) bool {
	t, _ := p.table.resolve(r.URL.Path)
	if t.upstream == "/" {
		// fluent-bit sends a bad token here, and uses tokens only after a 401.
		token := r.Header.Get(tokenHeader)
		return token != "" && len(token) != tokenChars
	}
	return t.name == tokenPath || t.class == paths.Identity || p.servesRegion(t)
}

// servesRegion reports whether a path is answered where there is no instance.
// The identity document makes some agents report that they run on EC2.
func (p *provider) servesRegion(t target) bool {
	return t.name == regionPath ||
		t.name == zonePath && p.cfg.Federated ||
		t.name == documentPath && (!p.cfg.Federated || p.cfg.AWS.IdentityDocument)
}

// regionOnly gives SDKs their region where there is no metadata service.
func (p *provider) regionOnly(t target) (*providers.Reply, *providers.Refusal) {
	switch {
	case !p.servesRegion(t):
		return nil, providers.Refuse(providers.ReasonUpstreamUnavailable, http.StatusNotFound,
			"%s does not exist here: there is no metadata service, so only credentials and the region are served", t.upstream)
	case t.name == documentPath:
		return jsonReply(regionDocument{Region: p.cfg.AWS.Region}), nil
	case t.name == zonePath:
		// The AWS CLI takes its region from here, less the last letter.
		return p.text(p.cfg.AWS.Region + "a"), nil
	}
	return p.text(p.cfg.AWS.Region), nil
}

// refuseMachine answers an agent that asks a federated AWS about the instance.
func refuseMachine(r *http.Request, t target) *providers.Refusal {
	refusal := providers.Refuse(providers.ReasonProbe, http.StatusNotFound,
		"this node is not on AWS, so only credentials and the region are served, and not %q", providers.Clip(r.URL.Path))
	if t.name == documentPath {
		refusal.Fix = "for an SDK that reads its region there, set AWS_REGION in the pod, or --aws-identity-document on the proxy"
	}
	return refusal
}
