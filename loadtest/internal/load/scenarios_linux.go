package load

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// Options says how long and how hard to measure.
type Options struct {
	Rounds      int           `json:"rounds"`
	Duration    time.Duration `json:"durationNanoseconds"` // of one subject's turn in a round
	Pods        int           `json:"pods"`                // on a node of the usual size
	Connections int           `json:"connections"`
	Rate        int           `json:"rate"`               // requests a second, where it is fixed
	Session     time.Duration `json:"sessionNanoseconds"` // the lifetime that stands for an hour
	Idle        time.Duration `json:"idleNanoseconds"`
	Seed        uint64        `json:"seed"` // of generated inputs
}

// Scenario is one measurement.
type Scenario struct {
	Name, About string
	run         func(*bench)
}

// Scenarios returns every scenario, in the order of a whole run.
func Scenarios() []Scenario {
	return []Scenario{
		{"wrk", "cached AWS credentials on kept-alive connections, sent by wrk", withWrk},
		{"exchange", "an SDK's whole exchange on a new connection: token, listing, credentials", throughput(wholeExchange, 1.3)},
		{"other-traffic", "a pod's other traffic, beside that on a node with no proxy", otherTraffic},
		{"memory", "peak resident memory while every pod calls at once", memory},
		{"credentials", "cached AWS credentials on kept-alive connections, from many pods", throughput(credentials, 0.9)},
		{"connections", "cached AWS credentials, a connection for each request", throughput(credentialsOnNewConnections, 0.95)},
		{"metadata", "static AWS metadata on kept-alive connections", throughput(instanceID, 0.9)},
		{"azure-token", "a cached Azure token on kept-alive connections", throughput(azureToken, 0.85)},
		{"azure-instance", "Azure's instance document on kept-alive connections", throughput(azureInstance, 0.85)},
		{"uplink", "what the uplink guard costs every other packet that leaves the node", uplinkGuard},
		{"latency", "cached AWS credentials at a fixed arrival rate", latency},
		{"federated", "a cached credential of a federated cloud, beside one of the home cloud", federatedSpeed},
		{"federated-memory", "what three federated clouds add to the peak resident memory", federatedMemory},
		{"neighbour", "a quiet pod's latency while another floods", neighbour},
		{"hostile", "a quiet pod's latency, and the peak memory, while another namespace does its worst", hostileNamespace},
		{"upstream", "calls to the cloud for 250 busy pods of 10 identities", upstream},
		{"upgrade", "calls to the cloud for the upgrade of a node", upgrade},
		{"idle", "processor time and API requests of an idle node", idle},
		// These come last, because the kernel takes a while to free so many namespaces.
		{"start", "the time from a start until every running pod is served, on the nodes of growth", start},
		{"new-pod", "the time to enter a new pod and to serve it, also among ten times the pods", newPod},
		{"handover", "the longest that pods wait during an upgrade, with 1 uplink and with 30", handover},
		{"repair", "the time to put back the rules of a pod that keeps flushing them", repair},
		{"growth", "cached credentials on nodes with ten times the rules, the stale CNI records or the pods", growth},
		{"commands", "check, plan, status, explain, whoami, a scrape and a reload, also with ten times the input", commands},
	}
}

// Select returns the scenarios with those names, or all for none.
func Select(names []string) ([]Scenario, error) {
	all := Scenarios()
	if len(names) == 0 {
		return all, nil
	}
	var chosen []Scenario
	for _, name := range names {
		i := slices.IndexFunc(all, func(s Scenario) bool { return s.Name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no scenario %q: choose from %s", name, strings.Join(Names(), ", "))
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}

// Names returns the name of every scenario.
func Names() (names []string) {
	for _, s := range Scenarios() {
		names = append(names, s.Name)
	}
	return names
}

// Run measures inside the lab. A scenario that fails, as on a wrong reply,
// gives no figures and does not stop the others.
func Run(scenarios []Scenario, options Options, progress io.Writer) Report {
	report := Report{Machine: describeMachine(), Options: options}
	for i, scenario := range scenarios {
		fmt.Fprintf(progress, "[%d/%d] %s: %s ", i+1, len(scenarios), scenario.Name, scenario.About)
		b := &bench{Options: options, progress: progress}
		err := lab.Run(func(t lab.T) {
			b.t = t
			scenario.run(b)
		})
		fmt.Fprintln(progress)
		result := Result{Name: scenario.Name, About: scenario.About, Figures: b.figures, Skipped: b.skipped}
		if err != nil {
			result.Figures, result.Error = nil, err.Error()
		}
		report.Results = append(report.Results, result)
	}
	return report
}
