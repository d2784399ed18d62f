package cache

import (
	"sync/atomic"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// TimedReply keeps a reply for the rest of the second in which it was built. It is for token
// replies, which count down in expires_in. The zero value is ready to use.
type TimedReply struct{ latest atomic.Pointer[datedReply] }

type datedReply struct {
	second int64
	reply  *providers.Reply
}

// Get returns the reply for the second of now, and builds it if there is none.
func (t *TimedReply) Get(now time.Time, build func() *providers.Reply) *providers.Reply {
	latest := t.latest.Load()
	if latest == nil || latest.second != now.Unix() {
		latest = &datedReply{now.Unix(), build()}
		t.latest.Store(latest)
	}
	return latest.reply
}
