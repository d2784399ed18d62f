// Package migrate reads a cluster, which may run kube2iam, kiam, aad-pod-identity or
// an earlier imds-proxy, and works out the settings under which its pods keep what they have.
package migrate

import (
	"fmt"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
)

// cluster is everything that a plan is made from.
type cluster struct {
	*inventory.Cluster
	exceptions            []azureException
	secretProviderClasses []SecretProviderClass
	networkPolicies       []NetworkPolicy
	// egress, named and unnamed are by namespace. named has the pods that a policy keeps
	// from the metadata address by naming it, and unnamed those that none lets reach it.
	egress         map[string][]*egressPolicy
	named, unnamed map[string][]block
	// unread says what could not be looked at.
	unread []string
	notes  []string
}

func (c *cluster) note(format string, args ...any) {
	c.notes = append(c.notes, fmt.Sprintf(format, args...))
}

type pod = inventory.Pod

// container adds the reading of an old tool's command line.
type container inventory.Container
