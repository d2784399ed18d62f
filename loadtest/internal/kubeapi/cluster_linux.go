// Package kubeapi makes a lab's node one of a Kubernetes cluster: it serves a
// stand-in API server in the cloud, and writes CNI records as a runtime would.
//
//	l := lab.NewAWS(t, "payments")
//	k := kubeapi.Attach(t, l.Lab, apiserver.New())
//	l.StartProxy(lab.ProxyConfig{Policy: policy, Flags: k.Flags})
//	pod := k.StartPod(apiserver.Pod{Namespace: "shop", Name: "api"})
package kubeapi

import (
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

const port = "6443"

// Cluster is a lab with an API server and a CNI cache.
type Cluster struct {
	*apiserver.Server
	// Flags make a proxy recognise this cluster's pods.
	Flags []string
	// Kubeconfig is a file; CNICacheDir holds results/, which starts empty.
	Kubeconfig, CNICacheDir string
	// NetnsSource is how the records of pods that start from now on name their namespace.
	NetnsSource apiserver.NetnsSource

	t   lab.T
	lab *lab.Lab
}

// Attach serves the API server to the lab's node, over TLS and HTTP/2. To
// exchange its tokens, make the lab's STS or Entra with server.Cluster().
func Attach(t lab.T, l *lab.Lab, server *apiserver.Server) *Cluster {
	t.Helper()
	c := &Cluster{Server: server, CNICacheDir: filepath.Join(l.Dir, "cni"), t: t, lab: l}
	certificate, trust, err := emulator.NewCertificate(lab.GatewayIPv4)
	c.must(err)
	front := &http.Server{
		Handler: server, ErrorLog: log.New(io.Discard, "", 0),
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{certificate}},
	}
	listener := server.Listener(l.Cloud.Listen(net.JoinHostPort(lab.GatewayIPv4, port)))
	go func() { _ = front.ServeTLS(listener, "", "") }()
	t.Cleanup(func() { front.Close() })

	caFile := l.WriteFile("kubernetes-ca.pem", string(trust))
	c.Kubeconfig = l.WriteFile("kubeconfig", apiserver.Kubeconfig(lab.GatewayIPv4, port, caFile))
	c.must(os.MkdirAll(c.Results(), 0o700))
	c.Flags = []string{
		"--callers=kubernetes", "--kubeconfig=" + c.Kubeconfig,
		"--node-name=" + apiserver.NodeName, "--cni-cache-dir=" + c.CNICacheDir,
	}
	return c
}

// Results is the directory of the records. Remove it for a node without the cache.
func (c *Cluster) Results() string { return filepath.Join(c.CNICacheDir, "results") }

// Pod is a running pod.
type Pod struct {
	*lab.Pod
	// Object is the pod as it was given to the API server. Change it with PutPod.
	Object apiserver.Pod
	// Record is the path of its CNI record.
	Record string

	sandbox apiserver.Sandbox
	cluster *Cluster
}

// StartPod binds a pod to the node and starts its sandbox. As at a real pod's
// first instruction, its status has no address.
func (c *Cluster) StartPod(object apiserver.Pod, options ...lab.PodOption) *Pod {
	c.t.Helper()
	return c.StartSandbox(c.PutPod(object), options...)
}

// StartSandbox is the runtime's half of StartPod, for a pod that PutPod returned.
func (c *Cluster) StartSandbox(object apiserver.Pod, options ...lab.PodOption) *Pod {
	c.t.Helper()
	return c.Adopt(object, c.lab.AddPod(object.Name, options...))
}

// Adopt writes the records that make any pod of the lab the sandbox of a pod that PutPod returned.
func (c *Cluster) Adopt(object apiserver.Pod, pod *lab.Pod) *Pod {
	c.t.Helper()
	sandbox := apiserver.Sandbox{Pod: object, Netns: pod.NetnsPath, Source: c.NetnsSource, Addrs: pod.Addresses()}
	if pod.HostLink != "" {
		sandbox.Links = []string{pod.HostLink}
		if c.lab.Node.Link(pod.HostLink).Attrs().MasterIndex != 0 {
			sandbox.Links = []string{lab.BridgeName, pod.HostLink}
		}
	}
	return &Pod{Pod: pod, Object: object, Record: c.WriteRecord(sandbox), sandbox: sandbox, cluster: c}
}

// WriteRecord puts any sandbox's records in the cache, and returns the path of eth0's.
func (c *Cluster) WriteRecord(sandbox apiserver.Sandbox) string {
	c.t.Helper()
	if sandbox.Source == apiserver.FromLoopback {
		c.write(sandbox.LoopbackRecord())
	}
	return c.write(sandbox.Record())
}

func (c *Cluster) write(name string, content []byte) string {
	c.t.Helper()
	path := filepath.Join(c.Results(), name)
	c.must(os.MkdirAll(c.Results(), 0o700))
	c.must(os.WriteFile(path, content, 0o600))
	return path
}

// Delete ends the pod in good order: its sandbox, its records, then its object.
// Remove takes away the sandbox alone, and leaves the other two stale.
func (p *Pod) Delete() {
	p.cluster.t.Helper()
	p.Remove()
	p.cluster.must(os.Remove(p.Record))
	if p.sandbox.Source == apiserver.FromLoopback {
		name, _ := p.sandbox.LoopbackRecord()
		p.cluster.must(os.Remove(filepath.Join(p.cluster.Results(), name)))
	}
	p.cluster.DeletePod(p.Object)
}

func (c *Cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatalf("set up the cluster: %v", err)
	}
}
