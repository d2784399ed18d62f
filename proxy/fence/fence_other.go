//go:build !linux

package fence

import (
	"context"
	"errors"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

var errNotLinux = errors.New("keeping pods from the real metadata service needs Linux")

// Fence can do nothing on this system.
type Fence struct{ wanted bool }

// New makes a Fence that does nothing.
func New(cfg Config) *Fence { return &Fence{cfg.Table || cfg.UplinkGuard} }

// Prepare does nothing on this system.
func (*Fence) Prepare() {}

// Install fails on this system, unless no part is wanted.
func (f *Fence) Install() error {
	if f.wanted {
		return errNotLinux
	}
	return nil
}

// Run waits until ctx ends.
func (*Fence) Run(ctx context.Context) { <-ctx.Done() }

// Status says that this system can have no fence.
func (f *Fence) Status() report.InterceptStatus {
	if f.wanted {
		return report.InterceptStatus{Enabled: true, Fault: errNotLinux.Error()}
	}
	return report.InterceptStatus{}
}

// Inspect fails on this system.
func Inspect() (*Report, error) { return nil, errNotLinux }

// Remove fails on this system.
func Remove() error { return errNotLinux }

// IsBeingRepaired is false on this system.
func IsBeingRepaired() bool { return false }

// DeleteClosedAt fails on this system.
func DeleteClosedAt() error { return errNotLinux }
