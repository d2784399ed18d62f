package server

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// knownPod is a peer that has joined its namespace's tenant.
func knownPod(table *peerTable, namespace string, number int) *pod {
	p := &pod{addr: fmt.Sprint(namespace, "/", number)}
	p.object.Store(&policy.Pod{Namespace: namespace, Name: p.addr})
	c := &conn{peer: p}
	table.add(c)
	table.findTenant(c.state, workBytes)
	table.drop(c)
	return p
}

// openConns returns those of a peer's new connections that are within the limit.
func openConns(table *peerTable, p *pod, wanted int) (admitted []*conn) {
	for range wanted {
		c := &conn{peer: p, server: &Server{cfg: Config{Yield: func() {}}}}
		if table.add(c) && c.excess == nil {
			admitted = append(admitted, c)
		}
	}
	return admitted
}

func (c client) wantNoReplyYet() {
	c.t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(50 * time.Millisecond))
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatalf("a request was answered out of turn: %v", err)
	}
	_ = c.SetReadDeadline(time.Time{})
}

func TestANamespaceOfManyPodsCrowdsOnlyItself(t *testing.T) {
	table := newPeerTable(0)
	for i := range 80 {
		openConns(table, knownPod(table, "hog", i), 100)
	}
	if n := len(openConns(table, knownPod(table, "hog", 80), 100)); n != fairConnections {
		t.Errorf("one more of its pods got %d connections", n)
	}
	excess := table.node.excess
	n := len(openConns(table, knownPod(table, "quiet", 0), maxPeerConnections+1))
	if n != maxPeerConnections || table.node.excess != excess+1 {
		t.Errorf("another namespace got %d connections, and %d excess ones", n, table.node.excess-excess)
	}
}

func TestAFullNodeOfOneNamespaceKeepsItsConnections(t *testing.T) {
	table := newPeerTable(0)
	for i := range 250 {
		conns := openConns(table, knownPod(table, "shop", i), 10)
		for _, c := range conns {
			if evicted, ok := table.reserve(c, idleCost); !ok || len(evicted) > 0 || len(conns) != 10 {
				t.Fatalf("pod %d has %d connections, got room (%v), and cost others %d", i, len(conns), ok, len(evicted))
			}
		}
	}
}

func TestTheNamespaceThatHoldsTheMostMemoryPaysThoughEachOfItsPodsHoldsLittle(t *testing.T) {
	table := newPeerTable(0)
	for i := range 80 {
		table.reserve(openConns(table, knownPod(table, "hog", i), 1)[0], 1<<20)
	}
	quiet := openConns(table, knownPod(table, "quiet", 0), 1)[0]
	if evicted, ok := table.reserve(quiet, 1<<20); !ok || len(evicted) > 0 {
		t.Errorf("a little room (%v) took %d evictions", ok, len(evicted))
	}
	if evicted, ok := table.reserve(quiet, 10<<20); !ok || len(evicted) != 8 {
		t.Errorf("much room (%v) took %d evictions", ok, len(evicted))
	}
	// A quiet pod in the hog's own namespace gets its room from that namespace too.
	evicted, ok := table.reserve(openConns(table, knownPod(table, "hog", 80), 1)[0], idleCost)
	if !ok || len(evicted) != 1 || evicted[0] == quiet {
		t.Errorf("room for a small pod (%v) took %d evictions; the quiet pod's was one: %v", ok, len(evicted), quiet.evicted)
	}
}

func TestAPodJoinsItsNamespaceWithAllThatItHoldsOnceItIsKnown(t *testing.T) {
	f := start(t, 0)
	for range 2 {
		f.startPod("late")
		object := f.pod.object.Swap(nil)
		c := f.dial()
		f.dial().get("/")
		f.pod.object.Store(object)
		for range 2 { // the proxy's own path is no way to stay out
			c.get(report.PingPath)
		}
	}
	state, _ := f.peers.find(f.pod)
	f.peers.mu.Lock()
	defer f.peers.mu.Unlock()
	if tenant := state.tenant.Load(); tenant.name != "shop" || tenant.connections != 4 || tenant.usage != f.peers.node {
		t.Errorf("the tenant %s holds %+v, and the node %+v", tenant.name, tenant.usage, f.peers.node)
	}
}

// orphan is a pod whose service account has been deleted.
type orphan struct{ *pod }

func (o orphan) Error() string  { return "its pod's service account does not exist" }
func (o orphan) Tenant() string { return "hog" }

func (o orphan) Caller(context.Context) (policy.Caller, error) {
	return policy.Caller{}, fmt.Errorf("cannot tell: %w", o)
}

func TestAPodThatStaysUnknownStillCountsAgainstItsNamespace(t *testing.T) {
	table := newPeerTable(0)
	known, unknown := openConns(table, knownPod(table, "hog", 0), 1)[0], &conn{peer: orphan{&pod{addr: "orphan"}}}
	table.add(unknown)
	table.findTenant(unknown.state, workBytes)
	if got := known.state.tenant.Load().connections; got != 2 {
		t.Errorf("the namespace has %d connections", got)
	}
}

func TestOnePingDoesNotLookAPodUp(t *testing.T) {
	f := start(t, 0)
	f.dial().get(report.PingPath)
	if state, _ := f.peers.find(f.pod); state.isKnown.Load() {
		t.Error("the pod was looked up before its records had to be complete")
	}
}

func TestANamespacesFurtherConnectionsWaitForATurnAndOthersDoNot(t *testing.T) {
	f := start(t, 0)
	for range promptConnections + 1 {
		f.startPod("web")
		c := f.dial()
		c.get("/")
		c.get("/")
	}
	flood, _ := f.peers.find(f.pod)
	flood.tenant.Load().turn.Lock()
	pass := sync.OnceFunc(flood.tenant.Load().turn.Unlock)
	defer pass()
	further := f.dial()
	further.send("GET /")

	for _, namespace := range []string{"quiet", "shop"} {
		f.startPodIn(namespace, "new")
		if got := f.dial().get("/"); got.body != "new" {
			t.Errorf("a new pod in %s: %+v", namespace, got)
		}
	}
	further.wantNoReplyYet()
	pass()
	if got := further.read(); got.body != "web" {
		t.Errorf("in its turn: %+v", got)
	}
}

func TestANamespaceIsHeldToItsRateAndDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const perSecond = tenantPods * (1000 + spareAccepts)
		table, began := newPeerTable(1000), time.Now()
		var flood []*conn
		for i := range 80 {
			flood = append(flood, openConns(table, knownPod(table, "hog", i), 1)...)
		}
		for i := range 3 * perSecond {
			flood[i%len(flood)].awaitTurn()
		}
		took := time.Since(began)
		if took.Round(10*time.Millisecond) != 2*time.Second {
			t.Errorf("a burst and two seconds' worth took %v", took)
		}
		openConns(table, knownPod(table, "quiet", 0), 1)[0].awaitTurn()
		if waited := time.Since(began) - took; waited > 0 {
			t.Errorf("another namespace waited %v", waited)
		}
	})
}

func TestEachNamespaceHasOneReportBuiltAtATime(t *testing.T) {
	f := start(t, 0)
	release, _ := f.tenantReports.Take(t.Context(), "shop")
	waiting := f.dial()
	waiting.send("GET " + report.WhoAmIPath)
	f.startPodIn("quiet", "api")
	if got := f.dial().get(report.WhoAmIPath); got.status != http.StatusOK {
		t.Errorf("another namespace: %+v", got)
	}
	waiting.wantNoReplyYet()
	release()
	if got := waiting.read(); !strings.Contains(got.body, "pod shop/web") {
		t.Errorf("in its turn: %+v", got)
	}
}

func TestAReportIsNotBuiltWithoutRoomForIt(t *testing.T) {
	f := start(t, 0)
	held := openConns(f.peers, f.pod, 1)[0]
	defer f.peers.drop(held)
	f.peers.reserve(held, tenantBudget-reportCost)
	if got := f.dial().get(report.WhoAmIPath); got.status != http.StatusTooManyRequests || !strings.Contains(got.body, "memory") {
		t.Errorf("%+v", got)
	}
}
