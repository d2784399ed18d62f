package daemon

import (
	"fmt"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// reader takes lines once it is open, for as long as it has room.
type reader struct {
	open chan struct{}
	mu   sync.Mutex
	room int
	text strings.Builder
}

func (r *reader) Write(line []byte) (int, error) {
	<-r.open
	r.mu.Lock()
	defer r.mu.Unlock()
	size := min(len(line), r.room)
	r.room -= size
	r.text.Write(line[:size])
	if size < len(line) {
		return size, syscall.ENOSPC
	}
	return size, nil
}

func newQueue(room int) (*LogQueue, *reader) {
	r := &reader{open: make(chan struct{}), room: room}
	return NewLogQueue(r, func(lost uint64) []byte { return fmt.Appendf(nil, "lost %d\n", lost) }), r
}

func TestLinesPastTheQueueAreCountedAndStatedWhereTheyAreMissing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, r := newQueue(2 * maxQueuedBytes)
		line := strings.Repeat("x", 1023) + "\n"
		for range 1024 + 7 {
			fmt.Fprint(q, line)
		}
		if q.Lost() != 7 {
			t.Errorf("%d lines are lost", q.Lost())
		}
		close(r.open)
		synctest.Wait()
		fmt.Fprintln(q, "after")
		q.Close()
		if rest, _ := strings.CutPrefix(r.text.String(), strings.Repeat(line, 1024)); rest != "lost 7\nafter\n" {
			t.Errorf("after the lines that fit came %.100q", rest)
		}
	})
}

func TestALossToAFullDiskIsStatedOnALineOfItsOwnOnceThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, r := newQueue(len("one\ntw"))
		defer q.Close()
		close(r.open)
		for _, line := range []string{"one", "two", "three"} {
			fmt.Fprintln(q, line)
		}
		time.Sleep(time.Minute)
		r.mu.Lock()
		r.room = 100
		r.mu.Unlock()
		time.Sleep(time.Minute)
		synctest.Wait()
		if got := r.text.String(); got != "one\ntw\nlost 2\n" || q.Lost() != 2 {
			t.Errorf("got %q, with %d lost", got, q.Lost())
		}
	})
}

func TestCloseGivesUpOnAReaderThatTakesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, r := newQueue(100)
		defer close(r.open)
		fmt.Fprintln(q, "last words")
		start := time.Now()
		q.Close()
		if waited := time.Since(start); waited != logCloseTimeout {
			t.Errorf("waited %v", waited)
		}
	})
}
