//go:build !linux

package doctor

import "context"

// Run has nothing to check on this system.
func Run(context.Context, Config) []Finding {
	return []Finding{{Check: "system", Result: Failure, Summary: "doctor checks a Linux node: run it there, or in the proxy's pod"}}
}

// Interception has nothing to check on this system.
func Interception(context.Context, Config) []Finding { return nil }
