//go:build !linux

package podnet

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

var errUnsupported = errors.New("network namespaces exist on Linux only; run this command on the node")

type (
	sockets  struct{}
	schedule struct{}
	runner   struct{}
)

func (*sockets) dial(context.Context, netip.AddrPort) (net.Conn, error) { return nil, errUnsupported }

// Static knows no container.
type Static struct{ Callers }

// NewStatic returns a Static that knows no container.
func NewStatic(upgrade.Dir, *zap.Logger) *Static { return &Static{} }

// AnyRunning is false.
func (*Static) AnyRunning() bool { return false }

// Run fails.
func (*Network) Run(context.Context, func()) error { return errUnsupported }

// Close does nothing.
func (*Network) Close() {}

// UpdateNested does nothing.
func (*Network) UpdateNested([]Resident) {}

// Survey fails.
func (*Network) Survey() ([]Resident, error) { return nil, errUnsupported }

// CheckKernel fails.
func CheckKernel() error { return errUnsupported }

// Mounted finds nothing.
func Mounted([]string) []string { return nil }

// Inspect fails.
func Inspect([]string) ([]string, error) { return nil, errUnsupported }

// Unroute fails.
func Unroute([]string) error { return errUnsupported }

// Clean fails.
func Clean([]string) error { return errUnsupported }
