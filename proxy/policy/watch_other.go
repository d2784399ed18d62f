//go:build !linux

package policy

import (
	"context"
	"os"
	"time"
)

// excludeWriters cannot see writers on this system.
func excludeWriters(*os.File) (release func(), err error) { return func() {}, nil }

// fileWatch looks every second: only Linux reports a close after a write.
type fileWatch struct{}

func newFileWatch() (*fileWatch, error) { return &fileWatch{}, nil }

func (*fileWatch) close() {}

func (*fileWatch) aim([]string) error { return nil }

func (*fileWatch) wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(time.Second):
		return nil
	}
}
