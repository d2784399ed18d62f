package load

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// mostTeams is a tenth of the includes that a policy may have, less one for the canary.
	mostTeams = 99
	// linear allows a little over ten for ten times the input, since sorting and caches cost more.
	linear = 12
)

// operated is a node of an organisation, in no cloud.
type operated struct {
	*node
	*organisation
	name string
	// canary's rule is what a reload changes. subject is the pod that is explained.
	canary, subject *kubeapi.Pod
	edits           int
	tokens, refused atomic.Int64
}

// operation returns the processor time of the command that it ran, if any.
type operation struct {
	name string
	run  func(*operated) time.Duration
}

func operations() []operation {
	return []operation{
		{"check", func(o *operated) time.Duration { return o.run(0, "check", "--policy", o.lab.Dir+"/old/policy.yaml") }},
		{"plan", func(o *operated) time.Duration {
			return o.run(2, "plan", "--policy", o.lab.Dir+"/new/policy.yaml", "--against", o.lab.Dir+"/old/policy.yaml",
				"--kubeconfig", o.cluster.Kubeconfig, "--provider=none", "--federate=aws,azure,gcp")
		}},
		{"status", func(o *operated) time.Duration { return o.run(0, "status") }},
		{"explain", func(o *operated) time.Duration {
			return o.run(0, "explain", o.subject.Object.Namespace+"/"+o.subject.Name)
		}},
		{"whoami", func(o *operated) time.Duration { o.subject.Read("/imds-proxy/whoami"); return 0 }},
		{"a scrape", func(o *operated) time.Duration { o.proxy.Metrics(); return 0 }},
		{"a reload", func(o *operated) time.Duration { o.reload(); return 0 }},
	}
}

func commands(b *bench) {
	nodes := []*operated{b.newOperated(1), b.newOperated(10)}
	for _, n := range nodes {
		b.note("tokens that pods got", n.name, float64(n.tokens.Load()), nil)
	}
	for _, n := range nodes {
		b.note("tokens that pods were refused", n.name, float64(n.refused.Load()), nil)
	}
	for _, op := range operations() {
		var elapsed, used [2][]float64
		for range b.Rounds {
			for i, n := range nodes {
				began, before := time.Now(), lab.CPUTime(b.t, n.proxy.PID())
				own := op.run(n)
				elapsed[i] = append(elapsed[i], milliseconds(time.Since(began)))
				time.Sleep(b.Duration / 8) // for the work that the proxy does after it has answered
				used[i] = append(used[i], milliseconds(own+lab.CPUTime(b.t, n.proxy.PID())-before))
			}
		}
		for i, n := range nodes {
			b.record(op.name+", ms", n.name, elapsed[i], elapsed[0], nil)
		}
		b.record(op.name+", CPU ms", nodes[0].name, used[0], used[0], nil)
		b.record(op.name+", CPU ms", nodes[1].name, used[1], used[0], atMost(linear))
		b.tick()
	}
}

func (b *bench) newOperated(scale int) *operated {
	pods, teams := scale*b.Pods, scale*min(b.Pods, mostTeams)
	n, api := &node{t: b.t, lab: lab.New(b.t)}, apiserver.New()
	n.federation = n.lab.Federate(api.Cluster(), providers.AWS, providers.Azure, providers.GCP)
	n.cluster = kubeapi.Attach(b.t, n.lab, api)
	o := &operated{node: n, organisation: newOrganisation(b.Seed, teams, n.federation), name: fmt.Sprintf("%d pods, %d team files", pods, teams)}
	o.files["policy.yaml"] = strings.Replace(o.files["policy.yaml"], "rules:\n",
		"rules:\n  - {include: canary.yaml, namespaces: [canary], mayClaim: {}}\n", 1)
	o.renameCanary()
	for name, text := range o.files {
		n.lab.WriteFile("old/"+name, text)
		// The proposed policy takes the Google identities away.
		n.lab.WriteFile("new/"+name, strings.ReplaceAll(text, "    gcp:", "    # gcp:"))
	}

	// The cluster has ten such nodes, and this one has pods of a tenth of the teams.
	for i := range 9 * pods {
		far := o.pod(fmt.Sprint("far-", i), teams)
		far.Node = fmt.Sprint("node-", 2+i%9)
		api.PutPod(far)
	}
	// The pods of one large Deployment share an identity, whose tokens so grow with the node.
	large := o.pod("", 1)
	for i := range pods {
		pod := o.pod(fmt.Sprint("near-", i), teams/10)
		if i%10 == 0 {
			large.Name = pod.Name
			pod = large
		}
		started := n.cluster.StartPod(pod)
		if n.pods = append(n.pods, started.Pod); i == 0 {
			o.subject = started
		}
	}
	o.canary = n.cluster.StartPod(apiserver.Pod{Namespace: "canary", Name: "canary"})
	n.proxy = n.lab.StartProxy(lab.ProxyConfig{Flags: slices.Concat(n.cluster.Flags, n.federation.Flags,
		[]string{"--provider=none", "--policy-configmap=kube-system/policy"})})
	o.fillCache()
	return o
}

// fillCache has each pod ask for a token of its own, and some for one that Entra refuses.
func (o *operated) fillCache() {
	var asking sync.WaitGroup
	turns := make(chan struct{}, 16)
	for i, pod := range o.pods {
		for _, domain := range []string{"example", "invalid"}[:1+o.random.IntN(2)] {
			turns <- struct{}{}
			asking.Go(func() {
				defer func() { <-turns }()
				path := strings.Replace(lab.AzureTokenPath, lab.AzureResource, fmt.Sprintf("https://r%d.%s", i, domain), 1)
				if reply, _ := pod.Try(context.Background(), http.MethodGet, path, lab.AzureHeader); reply.Status == http.StatusOK {
					o.tokens.Add(1)
				} else {
					o.refused.Add(1)
				}
			})
		}
	}
	asking.Wait()
}

// run runs a command that must exit with that code, and returns its processor time.
func (o *operated) run(code int, args ...string) time.Duration {
	var complaints lab.Transcript
	cmd := o.lab.CLI(args...)
	cmd.Stderr = &complaints
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != code {
		o.t.Fatalf("%s: %v, want exit code %d: %.2000s", args[0], err, code, &complaints)
	}
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}

// renameCanary publishes the policy with a new name for the canary's rule, which its refusals give.
func (o *operated) renameCanary() (rule string) {
	o.edits++
	rule = fmt.Sprint("edit-", o.edits)
	o.files["canary.yaml"] = lab.Policy("  - {name: " + rule + "}\n")
	o.cluster.PutConfigMap("kube-system", "policy", o.files)
	return rule
}

// reload changes one team's file, and waits until its pod sees the change.
func (o *operated) reload() {
	rule := o.renameCanary()
	o.poll(5*time.Millisecond, func() error {
		if reply := o.canary.Get("/native/id"); !strings.Contains(reply.Body, rule) {
			return fmt.Errorf("the canary still gets %v", reply)
		}
		return nil
	})
}
