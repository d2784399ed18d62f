package doctor

import (
	"cmp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

func checkAudience(n *node) finding {
	c, err := n.cluster()
	if err != nil {
		return found(NotChecked, "%v", err)
	}
	minted := n.audiences()
	if len(minted) == 0 {
		return found(OK, "no token is minted for a cloud")
	}
	accepted, err := c.client.AcceptedAudiences(n.ctx, minted, c.anyPod())
	switch {
	case len(accepted) > 0:
		return found(Failure, "the API server accepts the audience %s, so a token that is minted for a cloud also opens the cluster", strings.Join(accepted, " and ")).
			because("whoever holds such a token, this node or the cloud, can act as the pod's service account").
			fix("# Take it out of kube-apiserver's --api-audiences.",
				"# Or, on AWS, add another audience to the IAM OIDC provider and the roles' trust policies, and mint for that:",
				helmSet(`aws.tokenAudience="$AUDIENCE"`),
				"# Then take the old one out of the chart's serviceAccountTokens.audiences, or a node can still mint it.")
	case err != nil:
		return found(NotChecked, "%v", err)
	}
	return found(OK, "the API server does not accept %s", strings.Join(minted, " or "))
}

func (n *node) audiences() []string {
	return append(n.homes(), n.Federated...).Audiences(n.Provider)
}

// anyPod is one that a token can be bound to. It is zero if the node has none.
func (c cluster) anyPod() (pod providers.Caller) {
	if i := slices.IndexFunc(c.pods, func(p clusterPod) bool { return p.Metadata.Annotations[mirrorPod] == "" }); i >= 0 {
		meta := c.pods[i].Metadata
		pod = providers.Caller{Namespace: meta.Namespace, Pod: meta.Name, UID: meta.UID, ServiceAccount: cmp.Or(c.pods[i].Spec.ServiceAccountName, "default")}
	}
	return pod
}

// mirrorPod marks a static pod, which has no service account.
const mirrorPod = "kubernetes.io/config.mirror"

// homes is the node's cloud or, if that cannot be learnt, every candidate.
func (n *node) homes() providers.Clouds {
	var known providers.CloudName
	if n.Proxy != nil && n.Proxy.Node != nil {
		known = n.Proxy.Node.Cloud
	} else if c, err := n.cloud(); err == nil {
		known = c.Cloud
	}
	return slices.DeleteFunc(slices.Clone(n.Clouds), func(c providers.Cloud) bool { return known != "" && c.Name != known })
}
