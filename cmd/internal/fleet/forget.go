package fleet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Forgotten is what all nodes dropped of one identity.
type Forgotten struct {
	Coverage
	report.Forgotten
	// From names the nodes that had any.
	From []string `json:"from"`
}

// Forget has every proxy drop what it has cached for an identity.
func (f *Fleet) Forget(ctx context.Context, identity string) (*Forgotten, error) {
	answers, coverage, err := survey(ctx, f, func(n *node) (*report.Forgotten, error) {
		forgotten, err := run[report.Forgotten](ctx, f, n, "forget", identity)
		if errors.Is(err, errTooOld) {
			err = fmt.Errorf("%w; delete the proxy's pod to empty its cache", err)
		}
		return forgotten, err
	})
	if err != nil {
		return nil, err
	}
	all := &Forgotten{Coverage: coverage, Forgotten: report.Forgotten{Identity: identity}, From: []string{}}
	for _, a := range answers {
		if all.Credentials += a.value.Credentials; a.value.Credentials > 0 {
			all.From = append(all.From, a.node.name())
		}
	}
	return all, nil
}

// Print says what was dropped, and which nodes may still have it.
func (f *Forgotten) Print(w io.Writer) {
	p := report.NewPage(w, time.Now())
	defer p.Flush()
	if f.Credentials == 0 {
		p.Row("Dropped", "nothing: no node that answered had credentials for "+f.Identity+"; 'kubectl imds-proxy identities' lists the names")
	} else {
		p.Row("Dropped", fmt.Sprintf("%s for %s (%s)", report.Count(f.Credentials, "credential"), f.Identity, nodeList(f.From)))
	}
	f.printCoverage(p)
}
