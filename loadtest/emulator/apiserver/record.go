package apiserver

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
)

// NetnsSource is where a sandbox's records name its network namespace.
type NetnsSource int

// The sources, from the most trusted.
const (
	// FromNetns is the record's own "netns", which containerd 2 and CRI-O write.
	// The plugin's result repeats it.
	FromNetns NetnsSource = iota
	// FromLoopback is only the loopback plugin's record, as with Azure CNI on containerd 1.7.
	FromLoopback
	// FromResult is only the "sandbox" of eth0 in the plugin's result.
	FromResult
)

// Sandbox is a pod's network, as its container runtime set it up.
type Sandbox struct {
	Pod Pod
	// Netns is the path of its namespace. If empty, the records name one that does not exist.
	Netns  string
	Source NetnsSource
	Addrs  []netip.Addr
	// Links are on the node's side: a veth, after its bridge if it has one. Only the released proxy reads them.
	Links []string
}

type cniRecord struct {
	Kind        string      `json:"kind"`
	ContainerID string      `json:"containerId"`
	Config      string      `json:"config"`
	IfName      string      `json:"ifName"`
	NetworkName string      `json:"networkName"`
	Netns       string      `json:"netns,omitempty"`
	CNIArgs     [][2]string `json:"cniArgs"`
	Result      cniResult   `json:"result"`
}

type cniResult struct {
	CNIVersion string    `json:"cniVersion"`
	Interfaces []cniLink `json:"interfaces"`
	IPs        []cniIP   `json:"ips"`
}

type cniLink struct {
	Name    string `json:"name"`
	Sandbox string `json:"sandbox,omitempty"`
}

type cniIP struct {
	Address   string `json:"address"`
	Interface int    `json:"interface"`
}

// Record returns the name and content of the file that containerd would write
// for eth0 under results/ in its CNI cache.
func (s Sandbox) Record() (name string, content []byte) {
	record := s.newRecord("pods", "eth0")
	for _, name := range s.Links {
		record.Result.Interfaces = append(record.Result.Interfaces, cniLink{Name: name})
	}
	eth0 := cniLink{Name: "eth0"}
	if s.Source != FromLoopback {
		eth0.Sandbox = s.netns()
	}
	if s.Source == FromNetns {
		record.Netns = s.netns()
	}
	record.Result.Interfaces = append(record.Result.Interfaces, eth0)
	for _, addr := range s.Addrs {
		record.Result.IPs = append(record.Result.IPs, cniIP{netip.PrefixFrom(addr, addr.BitLen()).String(), len(s.Links)})
	}
	return record.file()
}

// LoopbackRecord is [Sandbox.Record] for the loopback plugin, which containerd 1.6 and 1.7 run for every pod.
func (s Sandbox) LoopbackRecord() (name string, content []byte) {
	record := s.newRecord("cni-loopback", "lo")
	record.Result.Interfaces = []cniLink{{Name: "lo", Sandbox: s.netns()}}
	record.Result.IPs = []cniIP{{Address: "127.0.0.1/8"}, {Address: "::1/128"}}
	return record.file()
}

func (s Sandbox) containerID() string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, s.Pod.UID, s.Netns)))
}

func (s Sandbox) netns() string { return cmp.Or(s.Netns, "/var/run/netns/cni-"+s.containerID()[:36]) }

func (s Sandbox) newRecord(network, ifName string) cniRecord {
	return cniRecord{
		Kind: "cniCacheV1", ContainerID: s.containerID(), Config: "e30=", IfName: ifName, NetworkName: network,
		CNIArgs: [][2]string{
			{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", s.Pod.Namespace}, {"K8S_POD_NAME", s.Pod.Name},
			{"K8S_POD_INFRA_CONTAINER_ID", s.containerID()}, {"K8S_POD_UID", s.Pod.UID},
		},
		Result: cniResult{CNIVersion: "1.0.0"},
	}
}

func (r cniRecord) file() (name string, content []byte) {
	return r.NetworkName + "-" + r.ContainerID + "-" + r.IfName, encode(r)
}
