package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// runPods has the cluster run each pod that is created, and checks that all are deleted.
func (c *cluster) runPods(kubelet func(*corev1.Pod) (state corev1.ContainerState, log string)) {
	var logs sync.Map
	const pods = "/api/v1/namespaces/{namespace}/pods"
	c.mux.HandleFunc("POST "+pods, func(w http.ResponseWriter, r *http.Request) {
		var pod corev1.Pod
		if err := json.NewDecoder(r.Body).Decode(&pod); err != nil {
			c.t.Error(err)
		}
		state, log := kubelet(&pod)
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: pod.Spec.Containers[0].Name, State: state}}
		logs.Store(pod.Name, log)
		c.Put("pods", &pod)
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(pod)
	})
	c.mux.HandleFunc("GET "+pods+"/{name}/log", func(w http.ResponseWriter, r *http.Request) {
		log, _ := logs.Load(r.PathValue("name"))
		fmt.Fprint(w, log)
	})
	c.mux.HandleFunc("DELETE "+pods+"/{name}", func(_ http.ResponseWriter, r *http.Request) { logs.Delete(r.PathValue("name")) })
	c.t.Cleanup(func() {
		for name := range logs.Range {
			c.t.Errorf("the pod %s was left", name)
		}
	})
}

func ended(outcome report.Outcome, result report.Result) (corev1.ContainerState, string) {
	log, _ := json.Marshal(report.Probe{Outcome: outcome, Diagnosis: report.Diagnosis{Checks: []report.Finding{{Check: "metadata", Result: result}}}})
	return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{}}, string(log)
}

func TestVerifyTriesANodeOfEachKind(t *testing.T) {
	c := newCluster(t, "serve", "--admin-listen", "[$(HOST_IP)]:1", "--federate", "gcp")
	for _, name := range []string{"web1", "web2", "gpu1"} {
		c.addServedNode(name, map[string]string{"karpenter.sh/nodepool": name[:3]})
	}
	c.addNode("win", map[string]string{"kubernetes.io/os": "windows"})
	c.runPods(func(pod *corev1.Pod) (corev1.ContainerState, string) {
		if probe := pod.Spec.Containers[0]; probe.Image != "example/imds-proxy:2" || !slices.Contains(probe.Command, "--federate=gcp") {
			t.Errorf("the pod runs %s in %s", probe.Command, probe.Image)
		}
		if pod.Spec.NodeName == "bare" {
			return ended(report.Bypass, report.Failure)
		}
		return ended(report.Served, report.OK)
	})
	c.run("verify").want(t, "", "gpu1: SERVED, for 1 node (pool gpu", "web1: SERVED, for 2 nodes (pool web", "Skipped: a Windows node")
	c.run("verify", "--all-nodes").want(t, "", "web2: SERVED")
	c.run("verify", "--node=win").want(t, "nothing was verified")
	c.addNode("bare", map[string]string{"karpenter.sh/nodepool": "web"})
	c.run("verify").want(t, "pods bypass the proxy on 1 node: bare", "bare: BYPASS, for 1 node (pool web, NO PROXY)")
}

func TestVerifyFailsWhereItLearnsNothing(t *testing.T) {
	c := newCluster(t)
	for _, name := range []string{"hanging", "unpullable", "crashed"} {
		c.addServedNode(name, nil)
	}
	c.runPods(func(pod *corev1.Pod) (corev1.ContainerState, string) {
		state, log := ended(report.Hanging, report.Failure)
		switch pod.Spec.NodeName {
		case "crashed":
			log = "{}"
		case "unpullable":
			state = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ErrImagePull"}}
		}
		return state, log
	})
	c.run("verify", "--all-nodes").want(t, "not verified on 3 nodes", "hanging: HANGING", "ErrImagePull", "made no report")
}

func TestVerifyRemovesItsPodsWhenInterrupted(t *testing.T) {
	c := newCluster(t)
	c.addServedNode("a", nil)
	c.addServedNode("b", nil)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	c.runPods(func(*corev1.Pod) (corev1.ContainerState, string) {
		interrupt() // while the pod's creation is under way
		return corev1.ContainerState{}, ""
	})
	if got := c.runUntil(ctx, "verify", "--all-nodes").want(t, "canceled"); strings.Contains(got.stdout, "SERVED") {
		t.Error(got.stdout)
	}
}
