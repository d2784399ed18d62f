package fence

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
)

const sealedVariable = "FENCE_TEST_SEALED"

// TestMain runs the tests again in an empty network namespace, since they
// change the firewall. They share it, so none of them is parallel.
func TestMain(m *testing.M) {
	if os.Getenv(sealedVariable) == "" {
		os.Exit(runSealed())
	}
	if links, err := net.Interfaces(); err != nil || anyUp(links) {
		fmt.Fprintln(os.Stderr, "refusing to change the firewall of a network that is in use", err)
		os.Exit(1)
	}
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}); err != nil {
		os.Exit(cannotRun(err))
	}
	goleak.VerifyTestMain(m)
}

func anyUp(links []net.Interface) bool {
	for _, l := range links {
		if l.Flags&net.FlagUp != 0 {
			return true
		}
	}
	return false
}

func runSealed() int {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), sealedVariable+"=1")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if os.Getuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}}
	}
	var exit *exec.ExitError
	if err := cmd.Run(); errors.As(err, &exit) {
		return 1
	} else if err != nil {
		return cannotRun(err)
	}
	return 0
}

func cannotRun(err error) int {
	fmt.Fprintln(os.Stderr, "skipped: these tests need a network namespace of their own; run them as root:", err)
	if os.Getenv("CI") == "true" {
		return 1
	}
	return 0
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// eventually spins, so that benchmarks can use it too.
func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s: %+v", what, inspect(t).Faults)
		}
	}
}

func inspect(t testing.TB) *Report {
	t.Helper()
	report, err := Inspect()
	must(t, err)
	return report
}

// fixture is a Fence with the table alone, which counts its repairs.
type fixture struct {
	*Fence
	repairs atomic.Int32
}

func newFixture(t testing.TB, cfg Config) *fixture {
	t.Helper()
	f := &fixture{}
	cfg.Table, cfg.OnRepair = true, func() { f.repairs.Add(1) }
	f.Fence = New(cfg)
	t.Cleanup(func() { must(t, Remove()) })
	return f
}

// lastLook differs after each pass of the loop that repairs the tables.
func (f *fixture) lastLook() *error { return f.parts[0].err.Load() }

// start returns once Run has had its first look. The result stops it.
func (f *fixture) start(t testing.TB) func() {
	t.Helper()
	before := f.lastLook()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		f.Run(ctx)
	}()
	stop := func() { cancel(); <-done }
	t.Cleanup(stop)
	eventually(t, "the first look", func() bool { return f.lastLook() != before })
	return stop
}

// edit changes the ruleset as another program would.
func edit(t testing.TB, change func(*nftables.Conn)) {
	t.Helper()
	conn := &nftables.Conn{}
	change(conn)
	must(t, conn.Flush())
}
