package upgrade

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// node is a state directory and a port. The active process answers a
// connection with its name.
type node struct {
	t       *testing.T
	dir     Dir
	addr    netip.AddrPort
	serving atomic.Int32
	// key, snapshot and restore are given to the processes that are launched next.
	key      []byte
	snapshot func() Snapshot
	restore  func(Snapshot)
}

type runner struct {
	ready *lifecycle.Milestone
	logs  *observer.ObservedLogs
	stop  func()
}

func newNode(t *testing.T) *node {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer free.Close()
	return &node{t: t, dir: Dir(t.TempDir()), addr: free.Addr().(*net.TCPAddr).AddrPort()}
}

func (n *node) launch(name string, addr netip.AddrPort) *runner {
	core, logs := observer.New(zap.InfoLevel)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	r := &runner{ready: lifecycle.NewMilestone(), logs: logs, stop: sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			n.t.Errorf("%s: %v", name, err)
		}
	})}
	n.t.Cleanup(r.stop)
	cfg := Config{
		Dir: n.dir, Key: n.key, Snapshot: n.snapshot, Restore: n.restore, Addrs: []netip.AddrPort{addr}, Ready: r.ready, Logger: zap.New(core),
		Serve: func(ctx context.Context, listeners []net.Listener, tookOver func()) error {
			tookOver()
			return n.serve(ctx, name, listeners[0])
		},
		ServeControl: func(net.Listener) {}, OnStandBy: func() {},
	}
	go func() { ended <- Run(ctx, cfg) }()
	return r
}

func (n *node) serve(ctx context.Context, name string, listener net.Listener) error {
	if n.serving.Add(1) > 1 {
		n.t.Error("two processes are active")
	}
	defer n.serving.Add(-1)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return nil
		} else if err != nil {
			return err
		}
		_, _ = io.WriteString(conn, name)
		_ = conn.Close()
	}
}

func (n *node) start(name string) *runner {
	r := n.launch(name, n.addr)
	r.ready.Reach()
	n.awaitServer(name)
	return r
}

func (n *node) server() string {
	conn, err := net.Dial("tcp", n.addr.String())
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	name, err := io.ReadAll(conn)
	if err != nil {
		return err.Error()
	}
	return string(name)
}

func (n *node) await(what string, happened func() bool) {
	n.t.Helper()
	for end := time.Now().Add(20 * time.Second); !happened(); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			n.t.Fatalf("never happened: %s", what)
		}
	}
}

func (n *node) awaitServer(name string) {
	n.t.Helper()
	n.await(name+" serves", func() bool { return n.server() == name })
}

func (n *node) awaitLog(r *runner, text string) {
	n.t.Helper()
	n.await("a log of "+text, func() bool { return r.logs.FilterMessageSnippet(text).Len() > 0 })
}

// wantServer allows no failed connection on the way.
func (n *node) wantServer(name string) {
	n.t.Helper()
	if got := n.server(); got != name {
		n.t.Fatalf("got %q, want %q", got, name)
	}
}

func TestTheOldProcessServesUntilTheNewOneIsReady(t *testing.T) {
	n := newNode(t)
	old := n.start("old")
	newer := n.launch("new", n.addr)
	n.awaitLog(newer, "taking over from it once ready")
	n.wantServer("old")
	newer.ready.Reach()
	n.awaitLog(old, "handed over")
	n.wantServer("new")
	old.stop()
	n.wantServer("new")
}

func TestTheOldProcessCarriesOnWhenTheNewOneEnds(t *testing.T) {
	n := newNode(t)
	n.start("old")
	for _, name := range []string{"new", "restarted"} {
		n.start(name).stop()
		n.wantServer("old")
	}
}

func TestAProcessThatIsNotReadyStillTakesAFreeLock(t *testing.T) {
	n := newNode(t)
	old := n.start("old")
	n.awaitLog(n.launch("new", n.addr), "taking over from it once ready")
	old.stop()
	n.wantServer("new")
}

func TestOfThreeGenerationsOnlyTheNewestServes(t *testing.T) {
	n := newNode(t)
	n.start("first")
	second := n.start("second")
	third := n.start("third")
	second.stop()
	for range 100 {
		n.wantServer("third")
	}
	third.stop()
	n.wantServer("first")
}

func TestAnUpgradeMayChangeTheAddressOfAPort(t *testing.T) {
	n := newNode(t)
	n.start("old")
	// The wildcard cannot be bound while the old process holds its address.
	newer := n.launch("new", netip.AddrPortFrom(netip.IPv4Unspecified(), n.addr.Port()))
	newer.ready.Reach()
	n.awaitServer("new")
	newer.stop()
	n.awaitServer("old")
}

func TestAPortThatSomethingElseHoldsIsNamed(t *testing.T) {
	n := newNode(t)
	squatter, err := net.Listen("tcp", n.addr.String())
	if err != nil {
		t.Fatal(err)
	}
	defer squatter.Close()
	err = Run(t.Context(), Config{Dir: n.dir, Addrs: []netip.AddrPort{n.addr}, Logger: zap.NewNop()})
	if err == nil || !strings.Contains(err.Error(), n.addr.String()) || !strings.Contains(err.Error(), "--listen") {
		t.Errorf("got %v", err)
	}
}

// otherRelease holds the lock, and speaks the protocol from literal bytes.
func otherRelease(t *testing.T, n *node, offer string) (newer *runner, conn net.Conn, unlock func() error) {
	lock, err := os.Create(n.dir.Path(lockFile))
	if err != nil || syscall.Flock(int(lock.Fd()), syscall.LOCK_EX) != nil {
		t.Fatal("cannot lock", err)
	}
	listener, err := n.dir.listen("unixpacket", handoverSocket)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	newer = n.launch("new", n.addr)
	newer.ready.Reach()
	if conn, err = listener.Accept(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_, _ = io.WriteString(conn, offer)
	return newer, conn, lock.Close
}

func TestVersion2OfTheProtocolStaysAsItIs(t *testing.T) {
	n := newNode(t)
	_, conn, unlock := otherRelease(t, n, `{"step":"offer","versions":[2,3],"later":"is ignored"}`)
	expect := func(want string) {
		packet := make([]byte, maxMessage)
		if size, err := conn.Read(packet); string(packet[:size]) != want {
			t.Fatalf("got %q, %v; want %q", packet[:size], err, want)
		}
	}
	expect(`{"step":"claim","addrs":["` + n.addr.String() + `"]}`)
	_ = unlock()
	_, _ = io.WriteString(conn, `{"step":"released"}`)
	expect(`{"step":"serving"}`)
	n.wantServer("new")
}

func TestWithNoVersionInCommonTheNewProcessSaysSoAndWaits(t *testing.T) {
	n := newNode(t)
	newer, conn, unlock := otherRelease(t, n, `{"step":"offer","versions":[3]}`)
	n.awaitLog(newer, "cannot hand over")
	_ = unlock()
	_ = conn.Close()
	n.awaitServer("new")
}

func TestANewProcessTakesASnapshotAtOnceAndAnotherBeforeItTakesOver(t *testing.T) {
	n := newNode(t)
	asked, answers, restored := make(chan struct{}), make(chan string), make(chan string, 2)
	n.snapshot = func() Snapshot {
		asked <- struct{}{}
		return Snapshot{"part": []byte(<-answers)}
	}
	n.start("old")
	n.restore = func(s Snapshot) { restored <- string(s["part"]) }
	newer := n.launch("new", n.addr)

	for _, want := range []string{"first", "second"} {
		<-asked
		newer.ready.Reach()
		n.wantServer("old")
		answers <- want
		if got := <-restored; got != want {
			t.Errorf("the %s snapshot is %q", want, got)
		}
	}
	n.awaitServer("new")
}
