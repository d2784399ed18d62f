package inventory

import "slices"

// NodesPath is where nodes are listed.
const NodesPath = "/api/v1/nodes"

// Node is the part of a node that is read.
type Node struct {
	Metadata struct {
		Name   string
		Labels map[string]string
	}
	Spec struct {
		ProviderID    string
		Unschedulable bool
		Taints        []struct{ Key, Effect string }
	}
	Status struct {
		Conditions Conditions
		NodeInfo   struct{ OSImage, KernelVersion, ContainerRuntimeVersion, Architecture string }
	}
}

// Conditions are those of a pod, a Job or a node.
type Conditions []struct{ Type, Status string }

// Has reports whether a condition, such as Ready, is true.
func (c Conditions) Has(condition string) bool {
	return slices.Contains(c, struct{ Type, Status string }{condition, "True"})
}

// Unfit says why the proxy cannot run on the node, or is empty.
func (n *Node) Unfit() string {
	labels := n.Metadata.Labels
	switch {
	case labels["kubernetes.io/os"] == "windows":
		return "a Windows node"
	case labels["type"] == "virtual-kubelet", labels["virtualization"] == "virtualnode2", labels["eks.amazonaws.com/compute-type"] == "fargate":
		return "a virtual node"
	}
	return ""
}
