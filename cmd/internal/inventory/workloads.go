package inventory

import (
	"cmp"
	"slices"
	"strings"
)

// workloadKinds are the kinds that hold a pod template. Each comes before the kinds that it controls.
var workloadKinds = []struct{ kind, path string }{
	{"daemonset", "/apis/apps/v1/daemonsets"},
	{"deployment", "/apis/apps/v1/deployments"},
	{"statefulset", "/apis/apps/v1/statefulsets"},
	{"cronjob", "/apis/batch/v1/cronjobs"},
	{"replicaset", "/apis/apps/v1/replicasets"},
	{"job", "/apis/batch/v1/jobs"},
	{"replicationcontroller", "/api/v1/replicationcontrollers"},
}

type workloadObject struct {
	Metadata Meta
	Spec     struct {
		Template    *Pod
		JobTemplate struct{ Spec struct{ Template *Pod } }
	}
	Status struct{ Conditions Conditions }
}

// pending reports whether a Job has yet to complete or fail.
func (w *workloadObject) pending() bool {
	return !w.Status.Conditions.Has("Complete") && !w.Status.Conditions.Has("Failed")
}

// workloadKey names a workload, as KIND/NAME, in its namespace.
type workloadKey struct{ namespace, name string }

// workloads groups pods and pod templates under their topmost controller.
type workloads struct {
	// controllers maps a ReplicaSet, Job or ReplicationController to its own controller.
	controllers map[workloadKey]string
	// templates are those from which pods will be made.
	templates []*Pod
	// history holds old templates and finished pods. If a workload has nothing else, as
	// with a custom resource, the newest entry shows what its next pod will be like.
	history []*Pod
}

func (all *workloads) add(kind string, w *workloadObject, template *Pod) {
	name, controller := kind+"/"+w.Metadata.Name, w.Metadata.Controller()
	template.Metadata.Namespace, template.Metadata.CreationTimestamp = w.Metadata.Namespace, w.Metadata.CreationTimestamp
	if controller != "" && (kind == "replicaset" || kind == "job" || kind == "replicationcontroller") {
		all.controllers[workloadKey{w.Metadata.Namespace, name}] = controller
		if name = controller; kind != "job" || !w.pending() {
			all.history = append(all.history, template.standFor(name))
			return
		}
	}
	all.templates = append(all.templates, template.standFor(name))
}

// standFor turns the pod into a stand-in for a workload's next pod.
func (p *Pod) standFor(workload string) *Pod {
	p.Workload, p.Metadata.Name, p.StandIn, p.Spec.NodeName = workload, workload, true, ""
	return p
}

// withStandIns returns the unfinished pods, and a stand-in for each template that has no such pod.
func (all *workloads) withStandIns(pods []*Pod) (joined []*Pod) {
	known := map[workloadKey][]*Pod{}
	keep := func(p *Pod) {
		key := workloadKey{p.Namespace(), p.Workload}
		known[key], joined = append(known[key], p), append(joined, p)
	}
	for _, p := range pods {
		controller := p.Metadata.Controller()
		p.Workload = cmp.Or(all.controllers[workloadKey{p.Namespace(), controller}], controller, "pod/"+p.Metadata.Name)
		if strings.HasPrefix(controller, "node/") { // a static pod
			p.Workload = "pod/" + p.Metadata.Name
		}
		if !p.finished() {
			keep(p)
		} else if controller != "" {
			all.history = append(all.history, p.standFor(p.Workload))
		}
	}
	for _, template := range all.templates {
		if !slices.ContainsFunc(known[workloadKey{template.Namespace(), template.Workload}], func(p *Pod) bool { return p.madeFrom(template) }) {
			keep(template)
		}
	}
	slices.SortStableFunc(all.history, func(a, b *Pod) int { return cmp.Compare(b.Metadata.CreationTimestamp, a.Metadata.CreationTimestamp) })
	for _, newest := range all.history {
		if len(known[workloadKey{newest.Namespace(), newest.Workload}]) == 0 {
			keep(newest)
		}
	}
	slices.SortStableFunc(joined, func(a, b *Pod) int { return strings.Compare(a.Name(), b.Name()) })
	return joined
}
