// This file keeps what the API server says of this node's pods, their
// namespaces and their service accounts.

package kube

import "github.com/imds-proxy/imds-proxy/proxy/policy"

// Entry is what is known of an unfinished pod.
type Entry struct {
	UID string
	// Pod is nil while something that it depends on is missing. Lacking then says
	// what, in words that are fit to show to the pod.
	Pod     *policy.Pod
	Lacking error
	// Running is what the kubelet last reported. It is late, and may be stale.
	Running bool
}
