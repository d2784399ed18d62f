package hostile

import (
	"context"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

const (
	// number stands in a stream's path for a count, which has at least four digits so that it can be a year.
	number      = "{n}"
	firstNumber = 1000
	endless     = 1 << 30
	// stagger spreads the starts, since real pods do not ask in step.
	stagger = 500 * time.Millisecond
)

// Stream is one kind of request from one pod. It is plain data, so that another process can send it.
type Stream struct {
	Name, Netns string
	Request     traffic.Request
	Connections int
	Rate        int // requests a second, or 0 for as fast as they are answered
	Cycle       int // how many different paths it asks for, in turn
}

// Tally counts the requests of the streams that have one name.
type Tally struct{ Answered, Limited, Failed int }

// Send sends the streams until ctx ends.
func Send(ctx context.Context, streams []Stream) map[string]Tally {
	results := make([]traffic.Result, len(streams))
	var running sync.WaitGroup
	for i, s := range streams {
		running.Go(func() {
			time.Sleep(rand.N(stagger))
			results[i] = traffic.Run(ctx, s.clients(ctx), s.Rate)
		})
	}
	running.Wait()
	tallies := map[string]Tally{}
	for i, r := range results {
		sum := tallies[streams[i].Name]
		tallies[streams[i].Name] = Tally{sum.Answered + r.Answered, sum.Limited + r.Limited, sum.Failed + r.Failed}
	}
	return tallies
}

func (s Stream) clients(ctx context.Context) []traffic.Client {
	clients := traffic.FromMount(s.Netns, s.Connections, s.Request)
	var count atomic.Int64
	count.Store(rand.Int64N(endless)) // so that no two pods, and no two runs, ask for the same
	for i := range clients {
		dial := clients[i].Dial
		clients[i].Dial = func() (traffic.Conn, error) {
			conn, err := dial()
			if err == nil {
				// The proxy may keep a hostile pod waiting, which must not hold up the end.
				context.AfterFunc(ctx, func() { conn.Close() })
			}
			return conn, err
		}
		if s.Cycle > 0 {
			clients[i].NextPath = func() string {
				return strings.Replace(s.Request.Path, number, strconv.Itoa(firstNumber+int(count.Add(1)%int64(s.Cycle))), 1)
			}
		}
	}
	return clients
}
