package lab

import (
	"os"
	"path/filepath"
	"sync"
	"testing"
)

// Addresses that are the same in every lab.
const (
	MetadataIPv4 = "169.254.169.254"
	MetadataIPv6 = "fd00:ec2::254"
	NodeIPv4     = "10.0.0.10" // on the node's eth0
	NodeIPv6     = "fd00:10::10"
	GatewayIPv4  = "10.0.0.1" // the cloud's end of that link, where its other services listen
	GatewayIPv6  = "fd00:10::1"
)

// Lab is one node in a cloud. The cloud holds the metadata address, one hop
// from the node, and routes everything else to the node.
type Lab struct {
	Cloud, Node *Namespace
	// Dir is for the lab's files. Its name is short enough for a socket's.
	Dir string
	// StateDir and PolicyFile are shared by the lab's proxies.
	StateDir, PolicyFile string
	// NetnsDir is where the lab's pods are mounted, and the only place where its proxies look.
	NetnsDir string
	// ProxyFlags and ProxyEnv tell each proxy where the cloud's services are.
	ProxyFlags, ProxyEnv []string

	t T

	mu      sync.Mutex
	pods    int // ever added
	proxies []*Proxy
	bridge  sync.Once
}

// New makes a lab whose cloud runs no service yet. It ends with t.
func New(t T) *Lab {
	t.Helper()
	l := &Lab{t: t, Cloud: NewNamespace(t, "the cloud"), Node: NewNamespace(t, "the node")}
	if testing.Testing() {
		dependOnProxySource()
	}
	var err error
	l.Dir, err = os.MkdirTemp(tempDir, "")
	must(t, err, "make a directory")
	t.Cleanup(func() { os.RemoveAll(l.Dir) })
	must(t, os.Chmod(l.Dir, 0o755), "open the directory to pods")
	l.StateDir, l.PolicyFile = filepath.Join(l.Dir, "state"), filepath.Join(l.Dir, "policy.yaml")
	l.NetnsDir = filepath.Join(l.Dir, "netns")
	must(t, os.Mkdir(l.NetnsDir, 0o755), "make a directory")

	l.Node.Connect("eth0", l.Cloud, "vpc0")
	l.Node.Sysctl("net/ipv4/ip_forward", "1")
	l.address(MetadataIPv4+"/32", NodeIPv4, GatewayIPv4, "/24", "0.0.0.0/0")
	if HasIPv6() {
		l.Node.Sysctl("net/ipv6/conf/all/forwarding", "1")
		l.address(MetadataIPv6+"/128", NodeIPv6, GatewayIPv6, "/64", "::/0")
	}
	return l
}

func (l *Lab) address(metadata, node, gateway, length, everywhere string) {
	l.t.Helper()
	l.Cloud.AddAddress("lo", metadata)
	l.Cloud.AddAddress("vpc0", gateway+length)
	l.Cloud.AddRoute("vpc0", everywhere, node)
	l.Cloud.AddNeighbour("vpc0", node, l.Node.Link("eth0").Attrs().HardwareAddr)
	l.Node.AddAddress("eth0", node+length)
	l.Node.AddRoute("eth0", everywhere, gateway)
	l.Node.AddNeighbour("eth0", gateway, l.Cloud.Link("vpc0").Attrs().HardwareAddr)
}

// WriteFile replaces a file under Dir in one step, and returns its path.
func (l *Lab) WriteFile(name, content string) string {
	l.t.Helper()
	path := filepath.Join(l.Dir, name)
	must(l.t, os.MkdirAll(filepath.Dir(path), 0o755), "make a directory")
	draft, err := os.CreateTemp(tempDir, "")
	must(l.t, err, "write "+name)
	defer draft.Close()
	_, err = draft.WriteString(content)
	must(l.t, err, "write "+name)
	must(l.t, draft.Chmod(0o644), "write "+name)
	must(l.t, draft.Close(), "write "+name)
	must(l.t, os.Rename(draft.Name(), path), "write "+name)
	return path
}

// SetPolicy replaces the policy file. A running proxy takes a moment to see it.
func (l *Lab) SetPolicy(policy string) {
	l.t.Helper()
	l.WriteFile(filepath.Base(l.PolicyFile), policy)
}
