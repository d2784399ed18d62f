package scenarios

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

func TestRecordsThatCannotBeReadHarmNoOtherPod(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	before, cut := k.StartPod(runningPod("red", "before")), k.StartPod(kubePod("blue", "cut"))
	whole, err := os.ReadFile(cut.Record)
	k.must(err)
	k.must(os.WriteFile(cut.Record, whole[:len(whole)/2], 0o600))
	path := func(name string) string { return filepath.Join(k.Results(), "pods-"+name+"-eth0") }
	for name, content := range map[string]string{
		"empty": "", "binary": "\x00\xff", "null": "null", "types": `{"ifName":"eth0","cniArgs":7,"netns":[]}`, "deep": strings.Repeat("[", 1<<16),
	} {
		k.must(os.WriteFile(path(name), []byte(content), 0o600))
	}
	k.must(os.Mkdir(path("folder"), 0o700))
	k.must(unix.Mkfifo(path("fifo"), 0o600))
	k.must(os.Symlink("/dev/zero", path("endless")))
	k.must(os.WriteFile(path("huge"), nil, 0o600))
	k.must(os.Truncate(path("huge"), 1<<36))

	k.start().wantRole(before.Pod, "red")
	k.wantRole(k.StartPod(kubePod("blue", "after")).Pod, "blue")
	k.wantRole(cut.Pod, kubeUnknown)

	// libcni writes in place, so half a record may be one that is still being written.
	k.must(os.WriteFile(cut.Record, whole, 0o600))
	k.wantRole(cut.Pod, "blue")
}

func TestARecordThatNamesAnotherPodsNamespaceChangesNeitherPod(t *testing.T) {
	t.Parallel()
	// The thief's plugin echoes the victim's namespace from a configuration that the thief wrote.
	for name, test := range map[string]struct {
		victim, thief apiserver.NetnsSource
		thiefIsOlder  bool
		thiefGets     string
	}{
		"the runtime writes netns":              {apiserver.FromNetns, apiserver.FromNetns, true, "blue"},
		"the runtime writes a loopback record":  {apiserver.FromLoopback, apiserver.FromLoopback, true, "blue"},
		"only the victim has netns":             {apiserver.FromNetns, apiserver.FromResult, true, kubeUnknown},
		"only the victim has a loopback record": {apiserver.FromLoopback, apiserver.FromResult, true, kubeUnknown},
		"there are only results":                {apiserver.FromResult, apiserver.FromResult, false, kubeUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKubeLab(t).start()
			k.NetnsSource = test.victim
			victim := k.StartPod(runningPod("red", "victim"))
			k.NetnsSource = test.thief
			thief := k.StartPod(runningPod("blue", "thief"))

			record, err := os.ReadFile(thief.Record)
			k.must(err)
			record = bytes.Replace(record, fmt.Appendf(nil, `,"sandbox":%q`, thief.NetnsPath), nil, 1)
			record = bytes.Replace(record, []byte(`{"name":"eth0"`), fmt.Appendf(nil, `{"name":"eth0","sandbox":%q`, victim.NetnsPath), 1)
			k.must(os.WriteFile(thief.Record, record, 0o600))
			written := time.Now().Add(time.Second)
			if test.thiefIsOlder {
				written = written.Add(-time.Hour)
			}
			k.must(os.Chtimes(thief.Record, written, written))

			k.wantRole(victim.Pod, "red")
			k.proxy.Kill()
			k.start().wantRole(thief.Pod, test.thiefGets)
			k.wantRole(victim.Pod, "red")
		})
	}
}

// With Multus, a pod's owner can write the configuration of its second interface.
func TestTheRecordOfASecondInterfaceNamesNobody(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	victim := k.AddPod("victim")
	name, record := apiserver.Sandbox{Pod: k.PutPod(kubePod("blue", "thief")), Netns: victim.NetnsPath}.Record()
	record = bytes.Replace(record, []byte(`"ifName":"eth0"`), []byte(`"ifName":"net1"`), 1)
	k.must(os.WriteFile(filepath.Join(k.Results(), strings.TrimSuffix(name, "eth0")+"net1"), record, 0o600))

	k.wantRole(victim, kubeUnknown)
	k.wantRole(k.Adopt(k.PutPod(kubePod("red", "victim")), victim).Pod, "red")
}

func TestAPodGetsNothingByTheRecordOfAnEarlierPodOfItsName(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	// It was deleted by force and runs on, and its name has passed to a pod with another UID.
	earlier := k.StartPod(kubePod("red", "api"))
	k.wantRole(earlier.Pod, "red")
	k.DeletePod(earlier.Object)
	later := k.StartPod(kubePod("red", "api"), lab.Bridged())

	k.wantRole(later.Pod, "red")
	k.wantRole(earlier.Pod, kubeUnknown)
}
