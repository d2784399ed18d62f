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

// Static knows no container on this platform.
type Static struct{ Callers }

// NewStatic returns a Static that knows no container.
func NewStatic(upgrade.Dir, *zap.Logger) *Static { return &Static{} }

// AnyRunning reports false on this platform.
func (*Static) AnyRunning() bool { return false }

// Run fails on this platform.
func (*Network) Run(context.Context, func()) error { return errUnsupported }

// Close does nothing on this platform.
func (*Network) Close() {}

// UpdateNested does nothing on this platform.
func (*Network) UpdateNested([]Resident) {}

// Survey fails on this platform.
func (*Network) Survey() ([]Resident, error) { return nil, errUnsupported }

// CheckKernel fails on this platform.
func CheckKernel() error { return errUnsupported }

// Mounted finds nothing on this platform.
func Mounted([]string) []string { return nil }

// Inspect fails on this platform.
func Inspect([]string) ([]string, error) { return nil, errUnsupported }

// Unroute fails on this platform.
func Unroute([]string) error { return errUnsupported }

// Clean fails on this platform.
func Clean([]string) error { return errUnsupported }
