//go:build !linux

package upgrade

import (
	"context"
	"errors"
)

// Run fails: the proxy serves on Linux only.
func Run(context.Context, Config) error {
	return errors.New("the proxy runs on Linux only; check and migrate run anywhere")
}

// Fetch fails: no proxy runs here.
func Fetch(context.Context, Dir) (Snapshot, error) { return nil, errors.ErrUnsupported }
