package podnet

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// runtimeCache is a CNI cache whose records are a second apart, in the order written.
type runtimeCache struct {
	cniCache
	t       *testing.T
	written time.Time
}

func newRuntimeCache(t *testing.T) *runtimeCache {
	return &runtimeCache{cniCache: cniCache{dir: t.TempDir()}, t: t, written: time.Unix(1_700_000_000, 0)}
}

func (c *runtimeCache) write(name, content string) {
	c.written = c.written.Add(time.Second)
	file := filepath.Join(c.dir, name)
	if err := errors.Join(os.WriteFile(file, []byte(content), 0o600), os.Chtimes(file, c.written, c.written)); err != nil {
		c.t.Fatal(err)
	}
}

// in names the pod in a namespace and its addresses, or says why there is none.
func (c *runtimeCache) in(netns string) string {
	found, err := c.find(time.Now(), mount{paths: []string{"/host/netns/" + netns}})
	if err != nil {
		return err.Error()
	}
	r := found[0]
	if r.err != nil {
		return r.err.Error()
	}
	return strings.TrimSuffix(fmt.Sprint(r.pod.name, " ", r.addrs), " []")
}

func recordOf(pod, ifName, network, netns, sandbox string) string {
	return fmt.Sprintf(`{"kind":"cniCacheV1","containerId":"c-%[1]s","ifName":%[2]q,"networkName":%[3]q,"netns":%[4]q,
		"cniArgs":[["K8S_POD_NAMESPACE","shop"],["K8S_POD_NAME",%[1]q],["K8S_POD_UID","uid-%[1]s"]],
		"result":{"interfaces":[{"name":%[2]q,"sandbox":%[5]q}]}}`, pod, ifName, network, netns, sandbox)
}

func byRuntime(pod, netns string) string {
	return recordOf(pod, "eth0", "pods", "/run/netns/"+netns, "")
}

func byLoopback(pod, netns string) string {
	return recordOf(pod, "lo", "cni-loopback", "", "/run/netns/"+netns)
}

func byPlugin(pod, netns string) string {
	return recordOf(pod, "eth0", "pods", "", "/run/netns/"+netns)
}

func TestEachPluginsRecordNamesItsPodsNamespace(t *testing.T) {
	for files, want := range map[string]struct{ netns, pod string }{
		"containerd-loopback containerd-ptp": {"cni-d25f58b9-8207-038d-5d1b-bdc7b0b6e122", "ptp [203.0.113.2]"},
		"containerd-bridge":                  {"cni-8aa5ba95-1c3d-a19c-bb24-dfc011ab4f67", "bridge [10.244.0.2]"},
		"containerd-dual-stack":              {"cni-792008c1-f438-0cc1-ae87-2499e8efe1cb", "dual-stack [10.245.0.2 2001:db8:1::2]"},
		"azure-cni":                          {"cni-1", "api [10.1.0.2]"},
		"cilium":                             {"cni-1", "api [10.1.0.2]"},
		"vpc-cni-ipv6-egress":                {"cni-1", "api [fd00:10:1::7]"},
		"calico":                             {"cni-566decd5-bc0d-d109-199e-dd5fb9eb8950", "red [203.0.113.139]"},
		"flannel":                            {"cni-afd87faa-4ed9-2991-3f3b-3b3b85e757b2", "red [203.0.113.13]"},
		"kube-router":                        {"cni-1d3fb475-c9e1-7173-5e4a-98a5c9508edd", "red [203.0.113.13]"},
		"multus-bridge":                      {"cni-f57cf080-a963-11f4-60e1-5804731be6e2", "red [203.0.113.13]"},
		"multus-macvlan":                     {"cni-507057ec-7233-d203-f068-bb8b94600735", "red [192.0.2.111]"},
	} {
		c := newRuntimeCache(t)
		for file := range strings.FieldsSeq(files) {
			content, err := os.ReadFile(filepath.Join("testdata", file))
			if err != nil {
				t.Fatal(err)
			}
			c.write(file, string(content))
		}
		if got := c.in(want.netns); got != want.pod {
			t.Errorf("%s: got %s, want %s", files, got, want.pod)
		}
	}
}

func TestARecordThatNamesAnotherPodsNamespaceHarmsNoOtherPod(t *testing.T) {
	none := errNoRecord.Error()
	for name, tc := range map[string]struct {
		records       []string
		victim, thief string
	}{
		"a plugin's result against the runtime, though older": {[]string{byPlugin("thief", "v"), byRuntime("victim", "v")}, "victim", none},
		"a plugin's result against loopback, though older":    {[]string{byPlugin("thief", "v"), byLoopback("victim", "v")}, "victim", none},
		"loopback against the runtime, though older":          {[]string{byLoopback("thief", "v"), byRuntime("victim", "v")}, "victim", none},
		"two results":                     {[]string{byPlugin("victim", "v"), byPlugin("thief", "v")}, "victim", none},
		"two loopback records":            {[]string{byLoopback("victim", "v"), byLoopback("thief", "v")}, "victim", none},
		"a sandbox with a better record":  {[]string{byPlugin("thief", "v"), byLoopback("thief", "t"), byPlugin("victim", "v")}, "victim", "thief"},
		"a second interface":              {[]string{recordOf("thief", "net1", "mine", "", "/run/netns/v"), byPlugin("victim", "v")}, "victim", none},
		"another network's link named lo": {[]string{recordOf("thief", "lo", "mine", "", "/run/netns/v"), byPlugin("victim", "v")}, "victim", none},
		"a victim's arguments beside the thief's own": {[]string{
			byPlugin("victim", "v"), strings.Replace(byPlugin("thief", "t"), `"uid-thief"]`, `"uid-thief"],["K8S_POD_NAME","victim"],["K8S_POD_UID","uid-victim"]`, 1),
		}, "victim", errNotAPod.Error()},
	} {
		c := newRuntimeCache(t)
		for i, record := range tc.records {
			c.write(fmt.Sprint(i), record)
		}
		if victim, thief := c.in("v"), c.in("t"); victim != tc.victim || thief != tc.thief {
			t.Errorf("%s: the victim's namespace has %q, and the thief's %q", name, victim, thief)
		}
	}
}

func TestTwoRecordsThatNothingTellsApartNameNobody(t *testing.T) {
	c := newRuntimeCache(t)
	c.write("a", byPlugin("one", "n"))
	c.written = c.written.Add(-time.Second)
	c.write("b", byPlugin("other", "n"))
	if got := c.in("n"); got != errContested.Error() {
		t.Errorf("got %s", got)
	}
}

func TestBrokenFilesHarmNoPodAndAreReadAgainOnceWhole(t *testing.T) {
	c := newRuntimeCache(t)
	whole := byRuntime("late", "l")
	for name, content := range map[string]string{
		"empty": "", "half": whole[:40], "zeroed": strings.Repeat("\x00", len(whole)), "other": `{"cniVersion":"1.0.0"}`,
		"huge": byRuntime("huge", "g") + strings.Repeat(" ", maxRecordBytes), "good": byRuntime("good", "g"),
	} {
		c.write(name, content)
	}
	if err := os.Mkdir(filepath.Join(c.dir, "folder"), 0o700); err != nil {
		t.Fatal(err)
	}
	if good, late := c.in("g"), c.in("l"); good != "good" || late != errNoRecord.Error() {
		t.Errorf("got %q and %q", good, late)
	}
	if c.write("half", whole); c.in("l") != "late" {
		t.Errorf("once whole: %s", c.in("l"))
	}
	if err := os.Remove(filepath.Join(c.dir, "good")); err != nil || c.in("g") != errNoRecord.Error() {
		t.Errorf("once removed: %s, %v", c.in("g"), err)
	}
}

func TestARecordIsFoundThoughItLeftTheFoldersTimeAsItWas(t *testing.T) {
	c := newRuntimeCache(t)
	c.write("first", byRuntime("first", "a"))
	before, err := os.Stat(c.dir)
	if err != nil || c.in("a") != "first" {
		t.Fatal(c.in("a"), err)
	}
	c.write("second", byRuntime("second", "b"))
	if err := os.Chtimes(c.dir, time.Time{}, before.ModTime()); err != nil || c.in("b") != "second" {
		t.Error(c.in("b"), err)
	}
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(byRuntime("api", "n")))
	f.Add([]byte(byLoopback("api", "n")))
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := parseRecord(data)
		if err != nil {
			return
		}
		if whole := r.pod.namespace != "" && r.pod.name != "" && r.pod.uid != ""; !whole && r.pod != (sandbox{}) {
			t.Errorf("a part of a pod's name: %+v", r.pod)
		}
	})
}
