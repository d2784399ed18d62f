//go:build e2e

// Package network tests the fence, pods' rules and doctor beside the real nft and iptables.
package network

import (
	"context"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
)

func TestMain(m *testing.M) {
	os.Exit(lab.Main(m, func() error {
		if err := os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"); err != nil {
			return err
		}
		for _, program := range []string{"nft", "iptables-nft", "iptables-legacy", "ip"} {
			if _, err := exec.LookPath(program); err != nil {
				return errors.Join(err, errors.New("run .ci/install network"))
			}
		}
		return nil
	}))
}

// eachIPTables runs a test once for each back end. Its scripts call $iptables.
func eachIPTables(t *testing.T, test func(t *testing.T, backend string)) {
	for _, backend := range []string{"nft", "legacy"} {
		t.Run("iptables-"+backend, func(t *testing.T) {
			t.Parallel()
			if backend == "legacy" && !lab.IsRealRoot() {
				lab.SkipOutsideCI(t, "legacy iptables needs root")
			}
			test(t, backend)
		})
	}
}

// sh runs a script in which iptables and ip6tables are those of the back end.
func sh(ns *lab.Namespace, backend, script string) string {
	prelude := `iptables() { iptables-` + backend + ` -w "$@"; }; ip6tables() { ip6tables-` + backend + ` -w "$@"; }` + "\n"
	return ns.Command("sh", "-ec", prelude+script).MustOutput()
}

func nft(ns *lab.Namespace, script string) {
	cmd := ns.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(script)
	cmd.MustOutput()
}

// paste runs the fix that doctor gave.
func paste(l *lab.Lab, f reports.Finding) { sh(l.Node, "nft", strings.Join(f.Fix, "\n")) }

func servedPod(t *testing.T, options ...lab.PodOption) (*lab.AWS, *lab.Pod, *lab.Proxy) {
	l := lab.NewAWS(t, "payments")
	pod := l.AddPod("payments", options...)
	return l, pod, l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod)})
}

func expectOwnRole(t *testing.T, l *lab.AWS, pod *lab.Pod) {
	t.Helper()
	if got := l.RoleOf(pod); got != pod.Name {
		t.Errorf("%s got the role %s", pod.Name, got)
	}
}

// expectBlocked needs no patience: the kernel answers a SYN that gets through
// before connect returns to wait.
func expectBlocked(t *testing.T, pod *lab.Pod, address string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 150*time.Millisecond)
	defer cancel()
	if conn, err := pod.DialContext(ctx, "tcp", address); err == nil {
		conn.Close()
		t.Fatalf("%s connected to %s", pod.Name, address)
	}
}

const metadata = lab.MetadataIPv4 + ":80"

func says(text string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(text)) })
}
