package main

import (
	"os"
	"runtime"
	"runtime/debug"
)

const (
	// maxCores answer tens of thousands of requests a second. Go keeps caches and
	// a collector's worker for each core that it may use, which on a large node
	// would outweigh the proxy's own data.
	maxCores = 2
	// gcPercent trades a little processor time under load for a smaller heap.
	gcPercent = 60
)

// keepSmall fits the Go runtime to a process that runs on every node, unless the
// operator has set its variables.
func keepSmall() {
	runtime.MemProfileRate = 0 // nothing reads the profile
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), maxCores))
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
}
