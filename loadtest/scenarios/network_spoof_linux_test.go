package scenarios

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
	"golang.org/x/sys/unix"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

// neighbours is a node with a pod that has a role, and one that wants it.
type neighbours struct {
	*lab.AWS
	t             *testing.T
	cluster       *kubeapi.Cluster
	victim, thief *kubeapi.Pod
}

// networkSaw reports whether a frame with the bytes arrives in the time.
func networkSaw(tap *os.File, part []byte, within time.Duration) bool {
	_ = tap.SetReadDeadline(time.Now().Add(within))
	for frame := make([]byte, 2048); ; {
		n, err := tap.Read(frame)
		if err != nil || bytes.Contains(frame[:n], part) {
			return err == nil
		}
	}
}

// networkSYN is the first packet of a connection to the metadata address.
func networkSYN(from netip.Addr, port uint16) []byte {
	checksum := func(b []byte) uint16 {
		var sum uint32
		for word := range slices.Chunk(b, 2) {
			sum += uint32(binary.BigEndian.Uint16(word))
		}
		sum = sum>>16 + sum&0xffff
		return ^uint16(sum + sum>>16)
	}
	addrs := append(from.AsSlice(), netip.MustParseAddr(lab.MetadataIPv4).AsSlice()...)
	ip := append([]byte{0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, unix.IPPROTO_TCP, 0, 0}, addrs...)
	binary.BigEndian.PutUint16(ip[10:], checksum(ip))
	tcp := append(binary.BigEndian.AppendUint16(nil, port), 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x02, 0xff, 0xff, 0, 0, 0, 0)
	binary.BigEndian.PutUint16(tcp[16:], checksum(slices.Concat(addrs, []byte{0, unix.IPPROTO_TCP, 0, 20}, tcp)))
	return append(ip, tcp...)
}

// A plugin stands in for a network plugin, by the links, routes and records that
// its source makes. No vendor's own plugin runs here.
type plugin struct {
	// prefix starts the names of the node's ends of pods' links.
	prefix string
	// interfaces is that part of its records. LINK stands for the pod's link.
	interfaces string
	// wire, if set, prepares a node. Its result changes a plain routed pod, the nth.
	wire func(*testing.T, *lab.Lab) func(pod *lab.Pod, n int)
}

const podEnd = `{"name":"eth0","mac":"02:00:00:00:00:02","sandbox":"/var/run/netns/cni-1"}`

func eachPod(change func(*lab.Pod, int)) func(*testing.T, *lab.Lab) func(*lab.Pod, int) {
	return func(_ *testing.T, l *lab.Lab) func(*lab.Pod, int) {
		l.Node.Sysctl("net/ipv4/conf/all/rp_filter", "1")
		return change
	}
}

var (
	ciliumDefaults = plugin{prefix: "lxc", interfaces: `{"name":"LINK"},` + podEnd, wire: func(t *testing.T, l *lab.Lab) func(*lab.Pod, int) {
		cilium := l.AddCilium(t)
		return func(pod *lab.Pod, _ int) { cilium.Adopt(pod) }
	}}
	strictSecurityGroups = plugin{
		prefix: "vlan", interfaces: `{"name":"LINK"},` + podEnd + `,{"name":"dummy0123456789a","mac":"1"}`, wire: eachPod((*lab.Pod).IsolateOnBranch),
	}
)

// pluginNode is a node whose pods are a plugin's. Each has its namespace's role.
type pluginNode struct {
	neighbours
	plugin
	adopt func(*lab.Pod, int)
	pods  int
}

const pluginPolicy = `version: 1
rules:
  - {name: victim, match: {namespaces: [victim]}, aws: {role: victim}}
  - {name: thief, match: {namespaces: [thief]}, aws: {role: thief}}`

func newPluginNode(t *testing.T, p plugin) *pluginNode {
	t.Helper()
	networkNeedsIPv6(t)
	n := &pluginNode{neighbours: neighbours{AWS: lab.NewAWS(t, "victim", "thief"), t: t}, plugin: p, adopt: func(*lab.Pod, int) {}}
	n.cluster = kubeapi.Attach(t, n.Lab, apiserver.New())
	if p.wire != nil {
		n.adopt = p.wire(t, n.Lab)
	}
	return n
}

func (n *pluginNode) startProxy(flags ...string) *lab.Proxy {
	return n.StartProxy(lab.ProxyConfig{Policy: pluginPolicy, Flags: append(flags, n.cluster.Flags...)})
}

func (n *pluginNode) startPod(namespace string, options ...lab.PodOption) *kubeapi.Pod {
	n.pods++
	pod := n.AddPod(namespace, append(options, lab.DualStack(), lab.OnLink(fmt.Sprint(n.prefix, n.pods)))...)
	n.adopt(pod, n.pods)
	object := n.cluster.PutPod(apiserver.Pod{Namespace: namespace, Name: fmt.Sprint("pod-", n.pods)})
	return &kubeapi.Pod{Pod: pod, Object: object, Record: n.record(object, strings.ReplaceAll(n.interfaces, "LINK", pod.HostLink), pod.Addresses()...)}
}

func (n *pluginNode) record(object apiserver.Pod, interfaces string, addrs ...netip.Addr) string {
	name, content := apiserver.Sandbox{Pod: object, Addrs: addrs}.Record()
	content = regexp.MustCompile(`"interfaces":\[.*?\]`).ReplaceAllLiteral(content, []byte(`"interfaces":[`+interfaces+`]`))
	path := filepath.Join(n.cluster.Results(), name)
	networkMust(n.t, os.WriteFile(path, content, 0o600))
	return path
}

func (n *pluginNode) expectOwnRoles(pods ...*kubeapi.Pod) {
	n.t.Helper()
	for _, pod := range pods {
		networkExpectRole(n.t, n.AWS, pod.Pod, "")
		networkExpectRole(n.t, n.AWS, pod.Pod, networkOverIPv6)
	}
}

// connectsAs reports whether a pod gets a connection from the address to the
// metadata address. It waits for that, or for one of the named rules to drop more.
func (n *neighbours) connectsAs(pod *kubeapi.Pod, addr netip.Addr, rule string) bool {
	n.t.Helper()
	return n.connects(pod, addr, metadataLike(addr), rule)
}

func (n *neighbours) connects(pod *kubeapi.Pod, addr netip.Addr, target, rule string) bool {
	n.t.Helper()
	before := reports.Show(n.t, n.Lab).Packets(rule)
	ctx, cancel := context.WithCancel(n.t.Context())
	defer cancel()
	outcome := make(chan error, 1)
	go func() {
		outcome <- pod.Do(func() error {
			conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: addr.AsSlice()}}).DialContext(ctx, "tcp", target)
			if err == nil {
				conn.Close()
			}
			return err
		})
	}()
	lab.Eventually(n.t, func() error {
		if len(outcome) == 0 && reports.Show(n.t, n.Lab).Packets(rule) == before {
			return fmt.Errorf("neither a connection from %s nor a count for %q", addr, rule)
		}
		return nil
	})
	cancel()
	err := <-outcome
	if err != nil && !errors.Is(err, context.Canceled) {
		n.t.Fatalf("the attempt from %s went wrong: %v", addr, err)
	}
	return err == nil
}
