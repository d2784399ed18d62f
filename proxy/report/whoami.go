package report

import (
	"io"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Where a pod asks who it is, and the header by which it knows that a proxy answered.
const (
	WhoAmIPath    = "/imds-proxy/whoami"
	VersionHeader = "X-Imds-Proxy"
)

// PingPath is answered with the name of the socket's namespace. Unlike whoami, it
// leaves no trace among the pod's refusals, so explain can ask for it.
const PingPath = "/imds-proxy/ping"

// WhoAmI is what a caller may learn of itself. It holds no secret.
type WhoAmI struct {
	PodStatus
	// Grant is that of the home cloud.
	Grant    *providers.Grant `json:"grant,omitempty"`
	Refusals []Refused        `json:"refusals,omitempty"`
}

// Print writes it as text.
func (who *WhoAmI) Print(w io.Writer) {
	e := &Explanation{Known: true, PodStatus: who.PodStatus, Grant: who.Grant, Refusals: who.Refusals}
	p := NewPage(w, time.Now())
	defer p.Flush()
	p.Row("Caller", callerLine(e))
	e.printAnswer(p)
	p.Section("Refusals", refusalLines(p, e))
}
