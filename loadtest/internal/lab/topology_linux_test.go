package lab_test

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

// echoSource answers each request in the namespace with the address it came from.
func echoSource(n *lab.Namespace) {
	n.Serve(":80", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		fmt.Fprint(w, host)
	}))
}

func TestPodsReachTheCloudFromTheirOwnAddresses(t *testing.T) {
	t.Parallel()
	if !lab.HasIPv6() {
		lab.SkipOutsideCI(t, "the kernel has no IPv6")
	}
	l := lab.New(t)
	echoSource(l.Cloud)
	for _, pod := range []*lab.Pod{l.AddPod("routed", lab.DualStack()), l.AddPod("bridged", lab.Bridged(), lab.DualStack())} {
		if got := pod.Read("/"); got != pod.IPv4.String() {
			t.Errorf("%s called from %s, want %s", pod.Name, got, pod.IPv4)
		}
		if got := pod.Read("http://[" + lab.MetadataIPv6 + "]/"); got != pod.IPv6.String() {
			t.Errorf("%s called from %s, want %s", pod.Name, got, pod.IPv6)
		}
	}
}

func TestARemovedPodsAddressAndLinkCanBeUsedAgain(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	echoSource(l.Cloud)
	for _, options := range [][]lab.PodOption{nil, {lab.Bridged()}} {
		old := l.AddPod("old", options...)
		old.Read("/")
		old.Remove()
		heir := l.AddPod("heir", append(options, lab.At(old.IPv4), lab.OnLink(old.HostLink))...)
		if got := heir.Read("/"); got != old.IPv4.String() {
			t.Errorf("the heir called from %s, want %s", got, old.IPv4)
		}
		if _, err := old.Try(t.Context(), http.MethodGet, "/"); err == nil {
			t.Error("a removed pod got a reply")
		}
	}
}

func TestLabsCannotReachEachOther(t *testing.T) {
	t.Parallel()
	echoSource(lab.New(t).Cloud)
	if reply, err := lab.New(t).AddPod("stranger").Try(t.Context(), http.MethodGet, "/"); err == nil {
		t.Errorf("another lab's cloud answered: %v", reply)
	}
}

func TestChildAsksTheCloud(t *testing.T) {
	lab.AsChild(t, func(args []string) error {
		conn, err := net.Dial("tcp", args[0])
		if err != nil {
			return err
		}
		status, err := os.ReadFile("/proc/self/status")
		host, _, _ := net.SplitHostPort(conn.LocalAddr().String())
		fmt.Println(host, os.Getuid(), strings.Contains(string(status), "CapEff:\t0000000000000000"))
		return err
	})
}

func TestAChildRunsInItsPodWithoutPrivileges(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	echoSource(l.Cloud)
	pod := l.AddPod("pod")
	got := pod.Child("TestChildAsksTheCloud", lab.MetadataIPv4+":80").Unprivileged().MustOutput()
	if want := pod.IPv4.String() + " 65534 true"; got != want {
		t.Errorf("address, user and lack of capabilities are %q, want %q", got, want)
	}
}

func TestRunEndsAtTheFirstFailureAndCleansUp(t *testing.T) {
	t.Parallel()
	var steps []string
	err := lab.Run(func(t lab.T) {
		t.Cleanup(func() { steps = append(steps, "outer") })
		t.Cleanup(func() { steps = append(steps, "inner") })
		for step := range 2 {
			steps = append(steps, "work")
			t.Fatalf("step %d", step)
		}
	})
	if got := fmt.Sprint(err, steps); got != "step 0 [work inner outer]" {
		t.Errorf("got %s", got)
	}
}

func TestAPodIsMountedUntilItIsRemoved(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	expectMounted := func(want int) {
		t.Helper()
		mounts, _ := os.ReadFile("/proc/self/mountinfo")
		files, _ := os.ReadDir(l.NetnsDir)
		if got := strings.Count(string(mounts), l.NetnsDir+"/"); got != want || len(files) != want {
			t.Fatalf("%d namespaces are mounted on %d files, want %d", got, len(files), want)
		}
	}
	pod, late := l.AddPod("pod", lab.InUserNamespace()), l.AddPod("late", lab.Unmounted())
	expectMounted(1)
	late.Mount()
	expectMounted(2)
	pod.Remove()
	expectMounted(1)
}
