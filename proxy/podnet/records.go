package podnet

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

// maxRecord is well above a record with the most annotations that a pod can have.
const maxRecord = 4 << 20

// source is where a record names its namespace. The lower, the more it is trusted:
// a plugin's result can be made to echo what a pod's author wrote.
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
	// A pod's author chooses the plugins of its other interfaces.
	if wire.Kind != "cniCacheV1" || wire.IfName != "eth0" && !isLoopback {
		return r, nil
	}
	for _, link := range wire.Result.Interfaces {
		if link.Name == wire.IfName && link.Sandbox != "" {
			r.netns, r.source = path.Base(link.Sandbox), fromNetworkPlugin
			if isLoopback {
				r.source = fromLoopbackPlugin
			}
		}
	}
	if wire.Netns != "" {
		r.netns, r.source = path.Base(wire.Netns), fromRuntime
	}
	for _, ip := range wire.Result.IPs {
		if prefix, err := netip.ParsePrefix(ip.Address); err == nil && !isLoopback {
			r.addrs = append(r.addrs, prefix.Addr().Unmap())
		}
	}
	return r, nil
}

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

// byTrust puts the better source first, and then the older record. A runtime names a
// namespace at random, so nobody else can name it before the runtime's own record does.
func byTrust(a, b *record) int {
	return cmp.Or(cmp.Compare(a.source, b.source), a.written.Compare(b.written))
}

// index holds the records that name each namespace, one for each sandbox.
type index map[string][]*record

// newIndex lets each sandbox name one namespace only, by its most trusted record.
func newIndex(files map[string]*record) index {
	sandboxes := map[string][]*record{}
	for _, r := range files {
		sandboxes[r.container] = append(sandboxes[r.container], r)
	}
	named := index{}
	for _, all := range sandboxes {
		slices.SortFunc(all, byTrust)
		best := *all[0]
		for _, r := range all {
			if best.addrs == nil {
				best.addrs = r.addrs
			}
		}
		if best.source != fromNowhere {
			named[best.netns] = append(named[best.netns], &best)
		}
	}
	return named
}

// These are shown to the caller, so they name no other pod.
var (
	errNoRecord  = errors.New("no record in the CNI cache names it")
	errContested = errors.New("the CNI records of two pods name it, and neither came first")
	errNotAPod   = errors.New("its CNI record lacks a pod's name and UID")
)

// find returns the record of the pod in a namespace.
func (named index) find(m mount) (*record, error) {
	var claims []*record
	for _, at := range m.paths {
		claims = append(claims, named[filepath.Base(at)]...)
	}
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

// cache reads the runtime's records when it is asked to. A record never changes once
// it is whole, so each is read once.
type cache struct {
	dir string

	mu     sync.Mutex
	listed time.Time
	fault  error
	files  map[string]*record
	// broken holds the size of each file that could not be parsed.
	broken map[string]int64
	named  index
}

// since returns an index that has every record written before that time.
func (c *cache) since(t time.Time) (index, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.listed.After(t) {
		c.listed = time.Now()
		c.fault = c.update()
	}
	return c.named, c.fault
}

func (c *cache) update() error {
	entries, err := os.ReadDir(c.dir)
	// A new node has no cache until its first pod starts.
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the CNI cache cannot be read: %w", err)
	}
	files, broken, added := make(map[string]*record, len(entries)), map[string]int64{}, false
	for _, entry := range entries {
		name := entry.Name()
		if known := c.files[name]; known != nil {
			files[name] = known
			continue
		}
		info, err := entry.Info()
		if err != nil || !info.Mode().IsRegular() || info.Size() > maxRecord {
			continue
		}
		if info.Size() == c.broken[name] {
			broken[name] = info.Size()
			continue
		}
		data, err := os.ReadFile(filepath.Join(c.dir, name))
		if err != nil {
			continue // it has gone, or is tried again next time
		}
		r, err := parseRecord(data)
		if err != nil {
			broken[name] = int64(len(data))
			continue
		}
		r.file, r.written = name, info.ModTime()
		files[name], added = r, true
	}
	if added || len(files) != len(c.files) {
		c.named = newIndex(files)
	}
	c.files, c.broken = files, broken
	return nil
}
