package providers

import (
	"io/fs"
	"testing"
)

// SetFirmware replaces the machine's DMI tables until the test ends.
func SetFirmware(t *testing.T, tables fs.FS) {
	before := firmware
	firmware = tables
	t.Cleanup(func() { firmware = before })
}
