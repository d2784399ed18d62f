//go:build !linux

package upgrade

import (
	"context"
	"errors"
	"net"
)

// Dial fails: no proxy runs here.
func (Dir) Dial(context.Context, string, string) (net.Conn, error) {
	return nil, errors.New("the proxy runs on Linux only; run this command on the node")
}
