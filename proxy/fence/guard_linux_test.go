package fence

import (
	"errors"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// loadWith loads the program, and attaches it nowhere, on a thread that has only those capabilities.
func loadWith(capabilities ...int) (err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // the thread ends with the goroutine
		var sets [2]unix.CapUserData
		for _, c := range capabilities {
			sets[c/32].Effective |= 1 << (c % 32)
			sets[c/32].Permitted |= 1 << (c % 32)
		}
		if err = unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err == nil {
			g := &guard{}
			if err = g.load(); err == nil {
				g.loaded.Close()
			}
		}
	}()
	<-done
	return err
}

// The verifier's rules depend on the capabilities, so loading as root proves little.
func TestTheProgramLoadsWithTheChartsCapabilitiesAlone(t *testing.T) {
	err := loadWith(unix.CAP_NET_ADMIN, unix.CAP_SYS_ADMIN, unix.CAP_BPF)
	if os.Getenv("CI") != "true" && (errors.Is(err, errCapability) || err != nil && strings.Contains(err.Error(), "no tcx")) {
		t.Skip("the uplink guard needs root and Linux 6.6:", err)
	}
	if err != nil {
		t.Fatalf("%+v", err)
	}
	if err := loadWith(unix.CAP_NET_ADMIN, unix.CAP_BPF); !errors.Is(err, errCapability) {
		t.Errorf("without CAP_SYS_ADMIN: %v", err)
	}
}
