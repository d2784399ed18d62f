package server

import (
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// What is remembered of one caller.
const (
	maxDisclosures = 64
	maxRefusals    = 32
)

// journal remembers what the log has said of a caller, so that no caller can
// fill the log, and nothing that it did is left out.
type journal struct {
	mu          sync.Mutex
	disclosures []disclosure // oldest first, as are refusals
	refusals    []Refused
	lines       *rate.Limiter // for refusals that differ only in their text
	repeatsDue  *time.Timer
}

type disclosure struct {
	rule string
	what providers.Disclosure
}

// disclosed notes a disclosure, and reports whether it is the first.
func (j *journal) disclosed(access *providers.Access, what *providers.Disclosure) bool {
	entry := disclosure{access.Grant.Rule, *what}
	j.mu.Lock()
	defer j.mu.Unlock()
	for i := len(j.disclosures) - 1; i >= 0; i-- {
		if j.disclosures[i] == entry {
			return false
		}
	}
	if len(j.disclosures) == maxDisclosures {
		j.disclosures = slices.Delete(j.disclosures, 0, 1)
	}
	// These may be parts of the request's first line, and would keep all of it.
	entry.what.Path, entry.what.Resource = strings.Clone(what.Path), strings.Clone(what.Resource)
	j.disclosures = append(j.disclosures, entry)
	return true
}

// refused notes a refusal and returns what to log now. A repeat is only
// counted, and onRepeats is called later to collect the counts.
func (j *journal) refused(access *providers.Access, request string, refusal *providers.Refusal, onRepeats func()) (news []Refused) {
	now := time.Now()
	kept := *refusal
	kept.Message, kept.Fix, kept.Identity = report.Truncate(kept.Message, maxLoggedText), report.Truncate(kept.Fix, maxLoggedText), report.Truncate(kept.Identity, maxLoggedText)
	j.mu.Lock()
	defer j.mu.Unlock()
	if earlier := j.repeatOf(&kept, now); earlier != nil {
		earlier.Count++
		earlier.unlogged++
		earlier.Last = now
		if j.repeatsDue == nil {
			j.repeatsDue = time.AfterFunc(repeatInterval, onRepeats)
		}
		return nil
	}
	if len(j.refusals) == maxRefusals {
		if oldest := j.refusals[0]; oldest.unlogged > 0 {
			news = append(news, oldest)
		}
		j.refusals = slices.Delete(j.refusals, 0, 1)
	}
	entry := Refused{Refused: report.Refused{Refusal: kept, Request: request, Count: 1, First: now, Last: now}, access: access}
	j.refusals = append(j.refusals, entry)
	entry.unlogged = 1
	return append(news, entry)
}

// repeatOf finds the refusal that this one repeats. For a caller that varies
// its requests without end, that is the latest with the same reason.
func (j *journal) repeatOf(refusal *providers.Refusal, now time.Time) (alike *Refused) {
	for i := range j.refusals {
		if earlier := &j.refusals[i]; earlier.Reason == refusal.Reason {
			if earlier.Message == refusal.Message {
				return earlier
			}
			alike = earlier
		}
	}
	if j.lines == nil {
		j.lines = rate.NewLimiter(rate.Every(5*time.Second), maxRefusals/2)
	}
	if j.lines.AllowN(now, 1) {
		return nil
	}
	return alike
}

// repeats returns the refusals that were repeated since they were last logged.
func (j *journal) repeats() (news []Refused) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.repeatsDue != nil {
		j.repeatsDue.Stop()
		j.repeatsDue = nil
	}
	for i := range j.refusals {
		if j.refusals[i].unlogged > 0 {
			news = append(news, j.refusals[i])
			j.refusals[i].unlogged = 0
		}
	}
	return news
}

// recent lists the refusals, newest first.
func (j *journal) recent() (list []report.Refused) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, refused := range j.refusals {
		list = append(list, refused.Refused)
	}
	slices.SortFunc(list, func(a, b report.Refused) int { return b.Last.Compare(a.Last) })
	return list
}

func (j *journal) hasDisclosed(identity, resource string) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.ContainsFunc(j.disclosures, func(d disclosure) bool { return d.what.Identity == identity && d.what.Resource == resource })
}
