package podnet

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/netip"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// source says which part of a record names its namespace. A lower value is trusted more, because a
// pod's author can sometimes influence what a plugin reports.
type source int

const (
	fromRuntime source = iota
	fromLoopbackPlugin
	fromNetworkPlugin
	fromNowhere
)

// sandbox is a pod, as the container runtime names it.
type sandbox struct{ namespace, name, uid string }

// record is one file of the runtime's CNI cache: one network of one sandbox.
type record struct {
	file      string
	written   time.Time
	container string
	// pod is zero if the record is not a pod's, or lacks the UID.
	pod   sandbox
	addrs []netip.Addr
	// netns is the last element of the namespace's path. The path itself is the
	// node's, and is never opened.
	netns  string
	source source
}

// wireRecord is libcni's format, which containerd and CRI-O both write.
type wireRecord struct {
	Kind      string      `json:"kind"`
	Container string      `json:"containerId"`
	IfName    string      `json:"ifName"`
	Network   string      `json:"networkName"`
	Netns     string      `json:"netns"`
	Args      [][2]string `json:"cniArgs"`
	Result    struct {
		Interfaces []struct {
			Name    string `json:"name"`
			Sandbox string `json:"sandbox"`
		} `json:"interfaces"`
		IPs []struct {
			Address string `json:"address"`
		} `json:"ips"`
	} `json:"result"`
}

// parseRecord fails for a file that is half written, or is no record at all.
func parseRecord(data []byte) (*record, error) {
	var wire wireRecord
	if err := json.Unmarshal(data, &wire); err != nil {
		return nil, err
	}
	r := &record{container: wire.Container, pod: sandboxOf(wire.Args), source: fromNowhere}
	isLoopback := wire.IfName == "lo" && wire.Network == "cni-loopback"
	// Other interfaces do not count, since a pod's author chooses their plugins.
	if wire.Kind != "cniCacheV1" || wire.IfName != "eth0" && !isLoopback {
		return r, nil
	}
	for _, link := range wire.Result.Interfaces {
		if link.Name == wire.IfName && link.Sandbox != "" {
			r.netns, r.source = baseName(link.Sandbox), fromNetworkPlugin
			if isLoopback {
				r.source = fromLoopbackPlugin
			}
		}
	}
	if wire.Netns != "" {
		r.netns, r.source = baseName(wire.Netns), fromRuntime
	}
	for _, ip := range wire.Result.IPs {
		if prefix, err := netip.ParsePrefix(ip.Address); err == nil && !isLoopback {
			r.addrs = append(r.addrs, prefix.Addr().Unmap())
		}
	}
	return r, nil
}

// baseName copies the name, so that the rest of the path can be freed.
func baseName(of string) string { return strings.Clone(path.Base(of)) }

func sandboxOf(args [][2]string) sandbox {
	var pod sandbox
	fields := map[string]*string{"K8S_POD_NAMESPACE": &pod.namespace, "K8S_POD_NAME": &pod.name, "K8S_POD_UID": &pod.uid}
	for _, arg := range args {
		if field := fields[arg[0]]; field != nil {
			// Multus repeats the runtime's arguments, and may add those of the pod's author.
			if *field != "" && *field != arg[1] {
				return sandbox{}
			}
			*field = arg[1]
		}
	}
	if pod.namespace == "" || pod.name == "" || pod.uid == "" {
		return sandbox{}
	}
	return pod
}

// byTrust sorts records by their source, the most trusted first, and then by age. A runtime names a
// namespace at random, so no other record can name it before the runtime's own record does.
func byTrust(a, b *record) int {
	return cmp.Or(cmp.Compare(a.source, b.source), a.written.Compare(b.written))
}

// These errors are shown to the caller, so they name no other pod.
var (
	errNoRecord  = errors.New("no record in the CNI cache names it")
	errContested = errors.New("the CNI records of two pods name it, and neither came first")
	errNotAPod   = errors.New("its CNI record lacks a pod's name and UID")
)

// lookup is the record of the pod in a namespace, or the reason why there is no record.
type lookup struct {
	*record
	err error
}

// resolve finds the pod in each namespace. It keeps no index, since a cache can
// hold thousands of records whose namespaces have long gone.
func resolve(files map[string]*record, mounts []mount) []lookup {
	wanted := map[string]int{}
	for i, m := range mounts {
		for _, at := range m.paths {
			wanted[filepath.Base(at)] = i
		}
	}
	sandboxes := map[string][]*record{}
	for _, r := range files {
		if _, ok := wanted[r.netns]; ok {
			sandboxes[r.container] = nil
		}
	}
	for _, r := range files {
		if all, ok := sandboxes[r.container]; ok {
			sandboxes[r.container] = append(all, r)
		}
	}
	// Each sandbox claims one namespace only, by its most trusted record.
	claims := make([][]*record, len(mounts))
	for _, all := range sandboxes {
		slices.SortFunc(all, byTrust)
		best := *all[0]
		if i := slices.IndexFunc(all, func(r *record) bool { return r.addrs != nil }); i >= 0 {
			best.addrs = all[i].addrs
		}
		if i, ok := wanted[best.netns]; ok {
			claims[i] = append(claims[i], &best)
		}
	}
	found := make([]lookup, len(mounts))
	for i := range found {
		found[i].record, found[i].err = choose(claims[i])
	}
	return found
}

// choose picks among the sandboxes that claim one namespace.
func choose(claims []*record) (*record, error) {
	slices.SortFunc(claims, byTrust)
	switch {
	case len(claims) == 0:
		return nil, errNoRecord
	case len(claims) > 1 && byTrust(claims[0], claims[1]) == 0 && claims[0].pod != claims[1].pod:
		return nil, errContested
	case claims[0].pod == sandbox{}:
		return nil, errNotAPod
	}
	return claims[0], nil
}
