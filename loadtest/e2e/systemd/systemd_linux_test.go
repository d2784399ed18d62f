//go:build e2e

// Package systemd has systemd-analyze read the units of deploy/systemd. Package hosts runs them.
package systemd

import (
	"os"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

const (
	serveUnit = "imds-proxy.service"
	bootUnit  = "imds-proxy-boot.service"
)

// shipped returns a file of deploy/systemd, with the lab's paths for a host's.
func shipped(t *testing.T, l *lab.Lab, name string) string {
	t.Helper()
	text, err := os.ReadFile("../../../deploy/systemd/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return strings.NewReplacer("/usr/local/bin/imds-proxy", lab.ProxyPath, "/etc/imds-proxy", l.Dir).Replace(string(text))
}

func TestSystemdAcceptsTheUnitsAndRatesTheProxysAsConfined(t *testing.T) {
	l := lab.New(t)
	serve, boot := l.WriteFile(serveUnit, shipped(t, l, serveUnit)), l.WriteFile(bootUnit, shipped(t, l, bootUnit))
	// It only warns of a misspelt key.
	if out, err := l.Node.Command("systemd-analyze", "verify", serve, boot).CombinedOutput(); err != nil || strings.Contains(string(out), "imds-proxy") {
		t.Errorf("verify: %v\n%s", err, out)
	}
	l.Node.Command("systemd-analyze", "security", "--offline=true", "--threshold=30", serve).MustOutput()
}
