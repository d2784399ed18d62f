package load

import (
	"fmt"
	"math"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

// withWrk repeats the credentials scenario with a generator that we did not
// write. wrk checks statuses but not bodies, and sends from one pod.
func withWrk(b *bench) {
	if _, err := exec.LookPath("wrk"); err != nil {
		b.skipped = "wrk is not installed; on Debian, run .ci/install bench"
		return
	}
	w := credentials()
	w.onePod = true
	subjects := b.contest(w)
	for _, s := range subjects {
		s.generator = func() traffic.Result { return b.wrk(s.calls[0]) }
	}
	b.interleave(subjects, 0)
	b.compare(subjects, perSecond(), atLeast(1.25))
	b.compare(subjects, cpuPerRequest(), nil)
}

func (b *bench) wrk(c call) traffic.Result {
	out := c.pod.Command("wrk", "--threads=1", fmt.Sprint("--connections=", c.connections),
		fmt.Sprint("--duration=", math.Ceil(b.Duration.Seconds())), "--timeout=10s",
		"--header="+c.request.Headers[0], "http://"+lab.MetadataIPv4+c.request.Path).MustOutput()
	counts := regexp.MustCompile(`(?s)(\d+) requests in .*Requests/sec: +([\d.]+)`).FindStringSubmatch(out)
	if counts == nil || strings.Contains(out, "Non-2xx") || strings.Contains(out, "Socket errors") {
		b.t.Fatalf("wrk says:\n%s", out)
	}
	answered, _ := strconv.Atoi(counts[1])
	rate, _ := strconv.ParseFloat(counts[2], 64)
	if rate == 0 {
		b.t.Fatalf("wrk got no reply:\n%s", out)
	}
	return traffic.Result{Answered: answered, Elapsed: time.Duration(float64(answered) / rate * float64(time.Second))}
}
