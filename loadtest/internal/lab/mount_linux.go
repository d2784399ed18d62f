package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// What a proxy leaves in a pod that it has entered.
const (
	ListenerPort = 8169 // or the next that is free
	RouteTable   = 8169
	RulePriority = 32000
)

// MountAt mounts the namespace on a new file until the test ends, and waits for nothing.
func (n *Namespace) MountAt(path string) {
	n.t.Helper()
	must(n.t, os.MkdirAll(filepath.Dir(path), 0o755), "make a directory")
	must(n.t, os.WriteFile(path, nil, 0o444), "make a mount point")
	must(n.t, unix.Mount(n.Path(), path, "", unix.MS_BIND, ""), "mount "+n.Name)
	n.t.Cleanup(func() { _ = unmount(path) })
}

func unmount(path string) error {
	if err := unix.Unmount(path, unix.MNT_DETACH); errors.Is(err, unix.ENOENT) {
		return nil
	} else if err != nil {
		return err
	}
	return os.Remove(path)
}

// Mount mounts a pod that is [Unmounted], and waits as [Lab.AddPod] does.
func (p *Pod) Mount() {
	p.t.Helper()
	p.MountAt(p.NetnsPath)
	p.awaitEntry()
}

// Unmount takes the pod's namespace out of [Lab.NetnsDir]. The test can still use it.
func (p *Pod) Unmount() {
	p.t.Helper()
	must(p.t, unmount(p.NetnsPath), "unmount "+p.Name)
}

// Abandon unmounts the pod and drops the lab's own hold on it. The kernel then frees
// the namespace, and with it the node's end of its link, unless something else holds it.
func (p *Pod) Abandon() {
	p.t.Helper()
	p.Unmount()
	p.close()
}

// CheckEntered fails unless the namespace has the routing rules that a proxy writes last.
func (n *Namespace) CheckEntered() error {
	families := []int{netlink.FAMILY_V4}
	if HasIPv6() {
		families = append(families, netlink.FAMILY_V6)
	}
	for _, family := range families {
		rules, err := n.Netlink.RuleList(family)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.Table == RouteTable }) {
			return fmt.Errorf("no proxy has entered %s", n.Name)
		}
	}
	return nil
}

// awaitEntry waits until a proxy has entered the pod, unless none is going to.
func (p *Pod) awaitEntry() {
	p.t.Helper()
	if _, err := os.Stat(p.NetnsPath); err != nil || !p.lab.proxyIsAwake() {
		return
	}
	// Asking the proxy costs a process, so only a slow entry does it.
	askAt := time.Now().Add(100 * time.Millisecond)
	Eventually(p.t, func() error {
		err := p.CheckEntered()
		if err != nil && time.Now().After(askAt) {
			if !p.lab.proxyEntersPods() {
				return nil
			}
			askAt = time.Now().Add(time.Second)
		}
		return err
	})
}

// proxyIsAwake reports whether a proxy is running, and none is paused.
func (l *Lab) proxyIsAwake() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(l.proxies, (*Proxy).Running) && !slices.ContainsFunc(l.proxies, (*Proxy).paused)
}

func (p *Proxy) paused() bool {
	if !p.Running() {
		return false
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	return strings.Contains(string(status), "State:\tT")
}

// proxyEntersPods is false for the released binary, with --intercept none, and after an uninstall.
func (l *Lab) proxyEntersPods() bool {
	var status struct {
		Ready      bool
		Intercept  struct{ Enabled bool }
		PodNetwork *struct{ Fault string }
	}
	out, _ := l.CLI("status", "-o", "json").Output()
	return json.Unmarshal(out, &status) == nil && status.Ready && status.Intercept.Enabled &&
		status.PodNetwork != nil && status.PodNetwork.Fault == ""
}
