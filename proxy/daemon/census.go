package daemon

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// census is what one look at the node's pods found.
type census struct {
	// found holds the UIDs of the pods that have been seen in a namespace. Such a pod
	// loses that namespace, when it ends, before the API server says so.
	found map[string]bool
	// alone holds when each pod or namespace was first seen without the other.
	alone    map[string]time.Time
	settling bool
	unserved map[string]string
}

// takeCensus reports each pod that has newly turned out not to be served.
func (n *podNetwork) takeCensus(residents []podnet.Resident, last census) census {
	now := census{found: map[string]bool{}, alone: map[string]time.Time{}, unserved: map[string]string{}}
	settled := func(key string, limit time.Duration) bool {
		now.alone[key] = cmp.Or(last.alone[key], time.Now())
		waited := time.Since(now.alone[key])
		now.settling = now.settling || waited < settleTime
		return waited >= limit
	}
	var list []report.UnservedPod
	unserved := func(name string, caller policy.Caller, reason string) {
		now.unserved[name], list = reason, append(list, report.UnservedPod{Pod: name, Reason: reason})
		if last.unserved[name] != reason {
			n.d.log.Error("cannot serve a pod", zap.String("pod", name), zap.String("reason", reason))
			n.d.broker.RaiseUnserved(caller.Identity(), reason)
		}
	}
	for _, r := range residents {
		if r.Unknown != nil {
			settled(r.Namespace.ID(), settleTime)
		} else if r.Caller.Pod != nil {
			now.found[r.Caller.Pod.UID] = true
		}
		if fault := r.Namespace.Fault(); fault != nil {
			unserved(r.String(), r.Caller, fault.Error())
		}
	}
	if n.d.pods != nil {
		for _, pod := range n.d.pods.store.Running() {
			if now.found[pod.UID] {
				continue
			}
			limit := settleTime
			if now.found[pod.UID] = last.found[pod.UID]; last.found[pod.UID] {
				limit = endTime
			}
			if settled(pod.UID, limit) {
				unserved(pod.Namespace+"/"+pod.Name, policy.Caller{Pod: pod}, noNamespace)
			}
		}
	}
	slices.SortFunc(list, func(a, b report.UnservedPod) int { return strings.Compare(a.Pod, b.Pod) })
	n.unserved.Store(&list)
	return now
}
