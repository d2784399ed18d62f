//go:build !linux

package upgrade

import (
	"context"
	"errors"
	"net"
)

// Run fails, because the proxy serves on Linux only.
func Run(context.Context, Config) error {
	return errors.New("the proxy runs on Linux only; check and migrate run anywhere")
}

// FetchSnapshot fails, because no proxy runs here.
func FetchSnapshot(context.Context, Dir) (Snapshot, error) { return nil, errors.ErrUnsupported }

// Dial fails, because no proxy runs here.
func (Dir) Dial(context.Context, string, string) (net.Conn, error) {
	return nil, errors.New("the proxy runs on Linux only; run this command on the node")
}
