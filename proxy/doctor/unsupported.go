//go:build !linux

package doctor

import (
	"context"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Run has nothing to check on this system.
func Run(context.Context, Config) []report.Finding {
	return []report.Finding{{Check: "system", Result: report.Failure, Summary: "doctor checks a Linux node: run it there, or in the proxy's pod"}}
}

// Interception has nothing to check on this system.
func Interception(context.Context, Config) []report.Finding { return nil }
