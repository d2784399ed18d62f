package load

import (
	"fmt"
	"io"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

// bench is one scenario's run.
type bench struct {
	Options
	t        lab.T
	progress io.Writer
	figures  []Figure
	skipped  string // why, if the scenario cannot run here
}

// subject is a server under test, with the pods that call it.
type subject struct {
	name  string
	pid   int
	calls []call
	// generator, if set, sends the calls instead of us.
	generator func() traffic.Result
	// during, if set, starts something that lasts for the subject's turn.
	during func() (stop func())
	turns  []turn
}

// call is what one pod sends.
type call struct {
	pod         *lab.Pod
	connections int
	request     traffic.Request
}

// turn is what a subject did in one round.
type turn struct {
	traffic.Result
	cpu time.Duration
}

// measure is one way to read a turn.
type measure struct {
	name string
	of   func(turn) float64
}

func perSecond() measure { return measure{"requests a second", turn.PerSecond} }

func cpuPerRequest() measure {
	return measure{"server CPU a request, µs", func(t turn) float64 { return microseconds(t.cpu) / float64(t.Answered) }}
}

func percentile(p float64) measure {
	return measure{fmt.Sprintf("p%v latency, µs", p), func(t turn) float64 { return microseconds(t.Latency(p)) }}
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// interleave gives each subject a turn in every round, so that whatever else
// the machine does falls on all alike. A rate of 0 is as fast as they answer.
func (b *bench) interleave(subjects []*subject, rate int) {
	for _, s := range subjects {
		b.send(s.name, s.calls, b.Duration/4, rate) // warms up
	}
	for round := range b.Rounds {
		for i := range subjects {
			s := subjects[(round+i)%len(subjects)]
			s.turns = append(s.turns, b.turnOf(s, rate))
		}
		b.tick()
	}
}

func (b *bench) turnOf(s *subject, rate int) turn {
	if s.during != nil {
		defer s.during()()
	}
	before := lab.CPUTime(b.t, s.pid)
	var result traffic.Result
	if s.generator != nil {
		result = s.generator()
	} else {
		result = b.send(s.name, s.calls, b.Duration, rate)
	}
	return turn{result, lab.CPUTime(b.t, s.pid) - before}
}

// send runs traffic of which every reply must be right.
func (b *bench) send(server string, calls []call, duration time.Duration, rate int) traffic.Result {
	var clients []traffic.Client
	for _, c := range calls {
		if c.request.HangUp {
			c.pod.Sysctl("net/ipv4/tcp_max_tw_buckets", "0") // or the pod would run out of ports
		}
		clients = append(clients, traffic.From(c.pod, c.connections, c.request)...)
	}
	result := traffic.RunFor(duration, clients, rate)
	if result.Failed > 0 {
		b.t.Fatalf("%s failed %d requests; the first: %v", server, result.Failed, result.Err)
	}
	if result.Limited > 0 {
		b.t.Fatalf("%s refused %d requests as over a limit", server, result.Limited)
	}
	return result
}

// sustain is send for a long time, with progress.
func (b *bench) sustain(calls []call, duration time.Duration, rate int) (answered int) {
	for range b.Rounds {
		answered += b.send(proxyName, calls, duration/time.Duration(b.Rounds), rate).Answered
		b.tick()
	}
	return answered
}

func (b *bench) tick() { fmt.Fprint(b.progress, ".") }

// compare records a measure of each subject, beside the first. The aim is for
// the second's ratio.
func (b *bench) compare(subjects []*subject, m measure, aim *Aim) {
	series := func(s *subject) (values []float64) {
		for _, t := range s.turns {
			values = append(values, m.of(t))
		}
		return values
	}
	for i, s := range subjects {
		var judged *Aim
		if i == 1 {
			judged = aim
		}
		b.record(m.name, s.name, series(s), series(subjects[0]), judged)
	}
}

// note records a figure that was taken once.
func (b *bench) note(measure, subject string, value float64, aim *Aim) {
	b.record(measure, subject, []float64{value}, nil, aim)
}

// record adds a figure from its value in each round. With a base, the aim is
// for the ratio to the base's value in the same round.
func (b *bench) record(measure, subject string, values, base []float64, aim *Aim) {
	figure := newFigure(measure, subject, values, base)
	figure.judge(aim)
	b.figures = append(b.figures, figure)
}
