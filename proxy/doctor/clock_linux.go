package doctor

import "time"

func checkClock(n *node) finding {
	// The metadata service is the second choice: its clock is the host machine's.
	var reply dated
	if issuers := n.issuers(); len(issuers) > 0 {
		reply = issuers[0].reply
	}
	if reply.skew == nil {
		c, _ := n.cloud()
		reply = c.front
	}
	if reply.skew == nil {
		return found(NotChecked, "no service answered with a date")
	}
	skew, direction := reply.skew.Abs().Truncate(time.Second), "ahead of"
	if *reply.skew < 0 {
		direction = "behind"
	}
	fix := []string{"# On the node:", "timedatectl set-ntp true && chronyc makestep"}
	switch {
	case skew >= 5*time.Minute:
		return found(Failure, "the node's clock is %s %s %s: signed requests can be refused, and expiry is misjudged", skew, direction, reply.url).fix(fix...)
	case skew >= 30*time.Second:
		return found(Warning, "the node's clock is %s %s %s", skew, direction, reply.url).fix(fix...)
	}
	return found(OK, "within %s of %s", skew+time.Second, reply.url)
}
